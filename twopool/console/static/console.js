// Keeps a page current. The server draws everything; this asks again and merges the answer in.

import { drawCharts } from "./charts.js";

const REFRESH_MS = 2000;
const BUSY_MS = 400;
const PATIENCE_MS = 8000;

const root = document.documentElement;
const main = () => document.querySelector("main");
let clockOffset = document.body.dataset.now * 1000 - Date.now();
let heardAt = Date.now();
let timer;

// What a person has typed, opened or drawn on is theirs, and stays as it is.
const merging = {
  callbacks: {
    beforeNodeMorphed: (node) => !node.matches?.("[data-keep]"),
    beforeAttributeUpdated: (name) => name !== "open",
  },
};

async function refresh() {
  clearTimeout(timer);
  if (document.hidden) return;
  const address = main().dataset.refresh;
  try {
    const response = await fetch(address ?? document.body.dataset.pulse, {
      headers: { "twopool-refresh": "1" },
      signal: AbortSignal.timeout(PATIENCE_MS),
    });
    if (address && response.redirected) return location.replace(response.url);
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    if (!page.getElementById("pulse")) throw new Error("The console asks you to sign in again.");
    for (const id of ["pulse", "sections", "outage", ...(address ? ["main"] : [])]) {
      Idiomorph.morph(document.getElementById(id), page.getElementById(id), merging);
    }
    if (address) document.title = page.title;
    document.body.className = page.body.className;
    clockOffset = page.body.dataset.now * 1000 - Date.now();
    heardAt = Date.now();
    setOffline(null);
    drawCharts();
  } catch (error) {
    setOffline(error.name === "Error" ? error.message : "The console does not answer.");
  }
  schedule();
}

function schedule() {
  clearTimeout(timer);
  timer = setTimeout(refresh, "busy" in main().dataset ? BUSY_MS : REFRESH_MS);
}

function setOffline(reason) {
  root.classList.toggle("offline", reason !== null);
  const text = reason ? `${reason} What you see is from ${new Date(heardAt).toLocaleTimeString()}.` : "";
  const notice = document.querySelector("#offline span");
  if (notice.textContent !== text) notice.textContent = text;
}

function span(seconds) {
  const parts = [[86400, "d"], [3600, "h"], [60, "m"], [1, "s"]].map(([size, unit]) => {
    const count = Math.floor(seconds / size);
    seconds -= count * size;
    return count ? count + unit : "";
  });
  const first = parts.findIndex(Boolean);
  return parts.slice(first, first + 2).join("");
}

function tick() {
  for (const time of document.querySelectorAll("time")) {
    const ahead = (Date.parse(time.dateTime) - Date.now() - clockOffset) / 1000;
    const length = span(Math.round(Math.abs(ahead)));
    const text = Math.abs(ahead) < 1 ? "just now" : ahead > 0 ? `in ${length}` : `${length} ago`;
    if (time.textContent !== text) time.textContent = text;
  }
  // After a sleep, or in a tab that was hidden, no request has failed yet.
  if (Date.now() - heardAt > PATIENCE_MS + REFRESH_MS && !root.matches(".offline")) {
    setOffline("Catching up.");
  }
}

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  root.dataset.theme = next === system ? "" : next;
  localStorage.setItem("twopool-theme", root.dataset.theme);
  drawCharts();
}

async function copy(button) {
  const source = document.getElementById(button.dataset.copy);
  getSelection().selectAllChildren(source); // plain HTTP has no clipboard, but has Ctrl-C
  await navigator.clipboard?.writeText(source.textContent);
  button.textContent = navigator.clipboard ? "Copied" : "Selected";
}

document.addEventListener("click", ({ target }) => {
  if (target.closest("#theme")) switchTheme();
  if (target.matches("[data-copy]")) copy(target);
});
document.addEventListener("formdata", ({ formData }) => {
  for (const [name, value] of [...formData]) if (value === "") formData.delete(name);
}, true);
document.addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key === "/" && search && !event.target.matches("input, select")) {
    event.preventDefault();
    search.select();
  }
});
document.addEventListener("visibilitychange", () => {
  tick();
  refresh();
});
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawCharts);

const current = document.querySelector("#sections [aria-current]"); // on a phone, the menu scrolls
current?.parentElement.scrollTo(current.offsetLeft - innerWidth / 3, 0);
drawCharts();
setInterval(tick, 1000);
schedule();
