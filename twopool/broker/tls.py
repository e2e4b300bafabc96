"""TLS as a URL asks for it, to the broker and to its management API."""

import ssl

from yarl import URL

# OpenSSL's codes for the checks that Python makes only from 3.13, such as a CA without keyUsage.
_STRICT_CHECKS = range(80, 95)


def verifying_context(url: URL) -> ssl.SSLContext:
    options = url.query
    context = ssl.create_default_context(cafile=options.get("cafile"), capath=options.get("capath"))
    if options.get("x509_strict") == "false":
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if "certfile" in options:
        # Without a password, OpenSSL would ask the terminal for that of an encrypted key.
        context.load_cert_chain(options["certfile"], options.get("keyfile"), password="")
    return context


def refusal(peer: str, error: BaseException) -> str | None:
    """What is wrong with a certificate, ours or the peer's. None if the error is about neither."""
    if isinstance(error, FileNotFoundError):
        return f"a certificate file named in the URL of {peer} does not exist"
    if isinstance(error, ssl.SSLCertVerificationError):
        text = f"the certificate of {peer} is not trusted: {error.verify_message}"
        if error.verify_code in _STRICT_CHECKS:
            text += (
                ". Python 3.13 and later hold certificates to RFC 5280: issue it again, or add "
                "x509_strict=false to the URL, which still verifies the chain and the host name"
            )
        return text
    if isinstance(error, ssl.SSLError):
        if "[X509" in str(error) or "PEM lib" in str(error):
            return f"a certificate file named in the URL of {peer} is not usable"
        if "CERTIFICATE" in str(error) or "UNKNOWN_CA" in str(error):
            return f"{peer} wants a client certificate that it trusts: check certfile and keyfile"
    return None
