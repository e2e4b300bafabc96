"""Every scene, the most important first."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from bench import analysis, commands, fairness, footprint, outbox, throughput, waits
from bench.arena import Link
from bench.entrants import (
    AIO_PIKA,
    AIO_PIKA_TWO,
    BARE,
    CELERY,
    CELERY_TWO,
    DRAMATIQ,
    FASTEST,
    FASTSTREAM,
    PEERS,
    PIKA,
    PIKA_BATCHED,
    PY_AMQP,
    RELEASED,
    SLOWER,
    TASKIQ,
    TWOPOOL,
    Entrant,
)
from bench.job import Job, Letter
from bench.results import Figures
from bench.throughput import drain
from bench.trial import Trial


@dataclass(frozen=True)
class Scene:
    name: str
    title: str
    measure: Callable[[Trial], Figures]
    cast: tuple[Entrant, ...]
    extras: tuple[Entrant, ...] = ()  # only with --full or --only, unless `is_whole_when_named`
    job: Job = field(default_factory=Job)
    link: Link = "direct"
    rounds: int = 1

    @property
    def is_whole_when_named(self) -> bool:
        """A figure of fairness says little without those of the same load with no groups."""
        return not self.cast or self in FAIRNESS


def _slow(toml: str = "", **changes: object) -> Job:
    """A 10 ms handler in 20 slots, which twopool's defaults split into 16 and 4."""
    return replace(Job(handler="scripted", slots=20, toml=toml), **changes)  # type: ignore[arg-type]


def _retry_every(delay: str) -> str:
    return f'retry = {{ attempts = 100000, first = "{delay}", factor = 1, jitter = 0 }}'


def _folding(key: str) -> dict[str, object]:
    # Folded copies are counted when their survivor runs, so a long wait would start the clock late.
    buffer = 'buffer = { size = 500, max_wait = "100ms", idle = "10ms" }'
    toml = f'kind = "reference"\n{buffer}\ndedup = {{ key = "{key}" }}'
    return {"handler": "folded", "toml": toml}


def _variation(name: str, title: str, job: Job, most: int = 10**6, link: Link = "direct") -> Scene:
    measure = partial(drain, most=most, times=0.75)
    return Scene(name, f"Drain: {title}", measure, FASTEST, SLOWER, job, link)


def _punctuality(name: str, delay: float) -> Scene:
    return Scene(
        name,
        f"How late a 1 s delay ends, as another route schedules 300,000 messages {delay} s ahead",
        partial(waits.punctuality, count=300_000, delay=delay),
        (),
        (TWOPOOL, RELEASED),
        _slow(routes=2, work_seconds=0),
    )


_BUFFER = 'buffer = { size = 500, idle = "10ms" }'
_REJECTING = AIO_PIKA.plus("reject", job={"reject": True})
_FEWER_RETRIES = {
    "aio-pika": 14_000,
    "dramatiq": 2500,
    "faststream": 7000,
    "celery": 1200,
    "taskiq": 4000,
}
_BATCHES = {"batch": True, "toml": _BUFFER}
_MANY = TWOPOOL.plus("many", job={"publisher": "many"})
_WITH_GROUPS = TWOPOOL.plus("group", job={"publisher": "grouped"})
_WITH_OPTIONS = TWOPOOL.plus("options", job={"publisher": "options"})
_SAME_MESSAGE = BARE.plus("same-message", job={"same_message": True})
_SAME_CALLS = BARE.plus("same-calls", module="bare_calls")
_BARE_PUBLISHERS = (BARE, _SAME_MESSAGE, _SAME_CALLS)
_SAME_WORK = BARE.plus("same-work", module="bare_ladder", pools=("primary", "secondary"))
_SAME_QUEUES = BARE.plus("same-queues", module="bare_waits", pools=("primary", "secondary"))
_OUTBOX = TWOPOOL.plus("outbox", module="outbox")
_OTHERS = (*PEERS, CELERY_TWO)

HEADLINES = [
    Scene(
        "drain",
        "Drain a full queue with an empty handler",
        drain,
        (TWOPOOL, RELEASED, *PEERS, PIKA, PIKA_BATCHED, PY_AMQP, BARE, _SAME_MESSAGE),
        (TWOPOOL.plus("scraped", scraped=True),),
        rounds=3,
    ),
    Scene(
        "publish",
        "Publish with confirms, 250 in flight for async clients",
        throughput.publish,
        (TWOPOOL, _WITH_GROUPS, _WITH_OPTIONS, _MANY, *PEERS, PIKA, PY_AMQP, *_BARE_PUBLISHERS),
        rounds=3,
    ),
    Scene(
        "retry",
        "Each message fails once and returns after 1 s",
        partial(throughput.retry, counts=_FEWER_RETRIES),
        (TWOPOOL, _REJECTING, _SAME_WORK),
        (RELEASED, *PEERS, BARE),
        job=Job(handler="scripted"),
        rounds=2,
    ),
]

BACKLOGS = [
    Scene(
        "idle",
        "Fresh wait on an idle worker",
        waits.idle,
        (TWOPOOL, AIO_PIKA),
        (DRAMATIQ, *SLOWER),
        _slow(),
    ),
    Scene(
        "backlog",
        "Fresh wait while 5,000 messages keep failing and return after 1 s",
        partial(waits.backlog, letter=Letter("fail", "retried")),
        (TWOPOOL, AIO_PIKA_TWO, AIO_PIKA),
        (CELERY_TWO, DRAMATIQ, *SLOWER),
        _slow(_retry_every("1s")),
    ),
    Scene(
        "backlog-500k",
        "Fresh wait while 500,000 messages keep failing",
        partial(waits.backlog, letter=Letter("fail", "retried"), count=500_000),
        (),
        (TWOPOOL, AIO_PIKA_TWO, *_OTHERS),
        _slow(_retry_every("1s")),
    ),
    Scene(
        "storm",
        "Fresh wait while 5,000 retries fail at once and return after 125 ms",
        partial(waits.backlog, letter=Letter("fail-at-once", "retried")),
        (TWOPOOL, AIO_PIKA_TWO, _SAME_QUEUES),
        _OTHERS,
        _slow(_retry_every("125ms"), delay=0.125),
    ),
    Scene(
        "burn",
        "Fresh wait while retries each compute for 200 ms",
        partial(waits.backlog, letter=Letter("burn", "retried")),
        (TWOPOOL, AIO_PIKA_TWO),
        (RELEASED, CELERY_TWO),
        _slow(_retry_every("1s")),
    ),
    Scene(
        "scheduled",
        "Fresh wait while 100,000 scheduled messages fall due",
        partial(waits.scheduled, count=100_000),
        (TWOPOOL, AIO_PIKA_TWO),
        _OTHERS,
        _slow(delay=4),
    ),
    Scene(
        "downtime",
        'Fresh wait as a worker starts on 5,000 old messages; `demote_after = "2s"`',
        waits.downtime,
        (TWOPOOL, AIO_PIKA_TWO),
        _OTHERS,
        _slow(f"primary = {{ demote_after = {waits.DEMOTE_AFTER} }}"),
    ),
    Scene(
        "outage",
        "Fresh wait just after 3 s in which every run hung for its 0.5 s timeout; breaker demoting",
        waits.outage,
        (TWOPOOL, AIO_PIKA_TWO),
        _OTHERS,
        _slow('timeout = 0.5\nbreaker = { failures = 20, cooldown = 1, overflow = "demote" }'),
    ),
    Scene(
        "neighbour",
        "Fresh wait while another route of the worker hangs in all its slots",
        waits.neighbour,
        (TWOPOOL, AIO_PIKA_TWO, _SAME_QUEUES),
        (TWOPOOL.plus("def", job={"plain": True}), *_OTHERS),
        _slow(routes=2),
    ),
    _punctuality("punctuality", 5),  # 4 s and then 1 s, so it ends in the short delay's level
    _punctuality("punctuality-1s", 1),
]

HANDLERS = [
    Scene(
        "plain",
        "Drain with a plain `def` handler",
        drain,
        (replace(TWOPOOL, pace=50_000), replace(RELEASED, pace=30_000), DRAMATIQ),
        (CELERY,),
        Job(plain=True),
    ),
    Scene(
        "typed",
        "Drain with a pydantic model as the body",
        drain,
        (TWOPOOL, RELEASED, FASTSTREAM),
        job=Job(handler="typed"),
    ),
    Scene(
        "process",
        'Drain with each run in a process of its own, 4 at a time: `executor = "process"`',
        drain,
        (replace(TWOPOOL, pace=8000), CELERY.plus("prefork", job={"prefork": True}, pace=2000)),
        job=Job(plain=True, slots=4, toml='executor = "process"\nprimary = { concurrency = 4 }'),
    ),
    Scene(
        "buffers",
        "Drain in batches, and folding 100 keys or keys that are all distinct",
        drain,
        (
            TWOPOOL,
            TWOPOOL.plus("batch", job=_BATCHES),
            TWOPOOL.plus("fold", job=_folding("json:sku")),
            TWOPOOL.plus("fold-distinct", job=_folding("body"), pace=80_000),
            TWOPOOL.plus("fold-distinct-redis", job=_folding("body"), pace=60_000, redis=True),
        ),
        (
            TWOPOOL.plus(
                "window-redis", job={"toml": "dedup = { window = 5 }"}, redis=True, pace=15_000
            ),
        ),
    ),
    Scene(
        "sqlite",
        "Write to SQLite, a transaction for each message or for each batch of 500",
        drain,
        (),
        (replace(TWOPOOL, pace=1500), TWOPOOL.plus("batch", job=_BATCHES, pace=40_000)),
        job=Job(handler="sqlite"),
    ),
    Scene(
        "publish-sync",
        "Publish with confirms from one thread, a message at a time",
        throughput.publish,
        (
            TWOPOOL,
            DRAMATIQ,
            PIKA,
            PY_AMQP,
            BARE,
            _SAME_MESSAGE,
        ),
        (CELERY, DRAMATIQ.plus("classic", job={"classic": True})),
        Job(publisher="sync"),
    ),
    Scene("outbox", "Relay a backlog from PostgreSQL", outbox.backlog, (_MANY, _OUTBOX)),
    Scene(
        "outbox-wait",
        "From a commit on PostgreSQL to the handler, on an idle system",
        outbox.wait,
        (_OUTBOX,),
        job=Job(handler="scripted", work_seconds=0),
    ),
]


def _keyed(variant: str, toml: str, **changes: Any) -> Entrant:
    return TWOPOOL.plus(variant, job={"toml": toml}, pace=40_000, **changes)


def _capped(name: str, title: str, toml: str) -> Scene:
    two = ("primary", "primary")
    cast = (_keyed("owner", toml, pools=two), _keyed("redis", toml, pools=two, redis=True))
    return Scene(
        name,
        f"Two workers, {title}",
        fairness.caps,
        cast,
        (replace(TWOPOOL, pools=two), replace(AIO_PIKA, pools=two)),
        _SIXTEEN,
    )


_SIXTEEN = _slow(slots=16)
_BY_CUSTOMER = 'key = "json:customer"'
_GROUP, _ORDER = (f"{setting} = {{ {_BY_CUSTOMER} }}" for setting in ("group", "order"))
_GROUPED = _keyed("group", _GROUP)
_FAIR = (_GROUPED, TWOPOOL, AIO_PIKA)
_BREAKER = 'breaker = { failures = 10, cooldown = "1s" }'
_BLOCKING = _keyed("order", f'{_ORDER}\nretry = {{ first = "10m" }}')

FAIRNESS = [
    Scene(
        "noisy",
        "Quiet groups' wait as one sends 20,000 at 4,000 a second, and another's runs take 3 s",
        partial(fairness.noisy, rate=4000, slow=100),
        _FAIR,
        job=_SIXTEEN,
    ),
    Scene(
        "burst",
        "Quiet groups' wait as one sends 20,000 as fast as the broker takes them",
        partial(fairness.noisy, rate=None),
        (_GROUPED,),
        _FAIR[1:],
        _SIXTEEN,
    ),
    Scene(
        "flood",
        "One group's 4,000 messages alone, 10 ms each in 16 slots",
        fairness.flood,
        (replace(TWOPOOL, scraped=True), replace(_GROUPED, scraped=True)),
        (AIO_PIKA,),
        _SIXTEEN,
    ),
    Scene(
        "floods",
        "The wait of a group's 200 messages, sent after 2,000 from each of seven others",
        fairness.floods,
        (),
        _FAIR,
        _SIXTEEN,
    ),
    Scene(
        "dead-group",
        "How late other groups' retries run while one fails 5,000 messages; a group breaker",
        fairness.dead_group,
        (_keyed("group", f"group = {{ {_BY_CUSTOMER}, {_BREAKER} }}\n{_retry_every('1s')}"),),
        _FAIR[1:],
        _slow(_retry_every("1s"), slots=16),
    ),
    _capped(
        "caps",
        "`limit.concurrency = 7` and `group.concurrency = 3`, on three groups",
        f"limit = {{ concurrency = 7 }}\ngroup = {{ {_BY_CUSTOMER}, concurrency = 3 }}",
    ),
    _capped(
        "rates",
        '`limit.rate = "100/s"` and `group.rate = "40/s"`, on three groups',
        f'limit = {{ rate = "100/s" }}\ngroup = {{ {_BY_CUSTOMER}, rate = "40/s" }}',
    ),
    Scene(
        "keyed",
        "Drain with 1,000 groups, or in order over 1,000 keys",
        partial(drain, customers=1000),
        (TWOPOOL, _GROUPED, _keyed("order", _ORDER)),
        (AIO_PIKA,),
    ),
    Scene(
        "one-group",
        "Memory while a million messages of one group drain",
        partial(fairness.memory, count=1_000_000, customers=1),
        (),
        (_GROUPED, TWOPOOL, PIKA_BATCHED),
    ),
    Scene(
        "many-groups",
        "Memory while 500,000 messages of 100,000 groups drain",
        partial(fairness.memory, count=500_000, customers=100_000),
        (),
        (_GROUPED, TWOPOOL, PIKA_BATCHED),
    ),
    Scene(
        "blocked-key",
        "Other keys' wait while one waits for a 10-minute retry, and gains 20,000 followers",
        fairness.blocked_key,
        (),
        (replace(_BLOCKING, scraped=True),),
        _SIXTEEN,
    ),
    Scene(
        "takeover",
        "A new owner's first fresh run, with 100,000 followers waiting",
        fairness.takeover,
        (),
        (_BLOCKING,),
        _SIXTEEN,
    ),
]

FOOTPRINT = [
    Scene(
        "footprint",
        "An idle worker",
        footprint.idle_worker,
        (TWOPOOL, RELEASED),
        (AIO_PIKA, DRAMATIQ),
    ),
    Scene("help", "`--help`", footprint.help_text, (TWOPOOL,), (DRAMATIQ, CELERY, TASKIQ)),
]

VARIATIONS = [
    _variation("10b", "bodies of 10 B", Job(size=10)),
    _variation("10kb", "bodies of 10 KB", Job(size=10_000), most=20_000),
    _variation("1mb", "bodies of 1 MB", Job(size=1_000_000), most=400),
    _variation("headers", "30 headers", Job(headers=30), most=60_000),
    _variation("tls", "over TLS", Job(), link="tls"),
    _variation("routes", "50 routes in one worker", Job(routes=50), most=80_000),
    _variation("delay", "2 ms added to each round trip", Job(), most=60_000, link="delayed"),
    _variation(
        "slots",
        "1,000 slots of 50 ms jobs",
        _slow("primary = { concurrency = 1000 }", slots=1000, work_seconds=0.05),
        most=36_000,
    ),
    Scene("10x", "Drain: ten times as many", partial(drain, times=10), (TWOPOOL,), PEERS),
]


def _command(name: str, line: str, removes: float = 0) -> list[Scene]:
    """The first release has no `waiting`. The second scene has ten times as many messages."""
    cast = (TWOPOOL, RELEASED, BARE) if line.startswith("parked") else (TWOPOOL,)
    measure = partial(commands.command, line=line, removes=removes)
    title = f"`twopool {line}`, from start to exit"
    return [
        Scene(name, title, measure, cast),
        Scene(f"{name}-1m", title, partial(measure, count=1_000_000), (), (TWOPOOL,)),
    ]


COMMANDS = [
    Scene(
        "analyze",
        "`twopool analyze` on a saved trace of 600,000 messages",
        analysis.analyze,
        (TWOPOOL, RELEASED),
    ),
    *_command("parked-list", "parked list orders"),
    *_command("parked-export", "parked export orders"),
    *_command("parked-replay", "parked replay orders", removes=1),
    *_command("waiting-list", "waiting list"),
    *_command("waiting-run", "waiting run orders", removes=1),
]

GROUPS = {
    "headlines": HEADLINES,
    "backlogs": BACKLOGS,
    "handlers": HANDLERS,
    "fairness": FAIRNESS,
    "at-rest": FOOTPRINT,
    "variations": VARIATIONS,
    "commands": COMMANDS,
}
BY_DEFAULT = ("headlines", "backlogs", "handlers", "fairness", "at-rest")
SCENES = {scene.name: scene for group in GROUPS.values() for scene in group}
