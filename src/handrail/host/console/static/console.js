// Every page works without this file. It keeps a page current, sends forms in place, and adds the keys.

const POLL_MS = 1500;
const SLOWEST_POLL_MS = 20000;
const $ = (selector) => document.querySelector(selector);
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const hasDraft = (root) => all("textarea", root).some((field) => field.value);
const rows = () => all("[data-row]:not([inert])");

let version = "";
let newest = 0;
let stream = null;
let draft = { agent: "", text: "" };

function showTimes(root) {
  for (const element of all("time", root)) {
    const date = new Date(element.dateTime);
    const minutes = Math.round((date - Date.now()) / 60000);
    const isToday = date.toDateString() === new Date().toDateString();
    element.title = date.toLocaleString();
    if (!element.hasAttribute("data-relative")) {
      element.textContent = date.toLocaleString([], { dateStyle: isToday ? undefined : "medium", timeStyle: "short" });
    } else {
      const [size, unit] = [[1440, "day"], [60, "hour"]].find(([size]) => Math.abs(minutes) >= size) ?? [1, "minute"];
      const words = new Intl.RelativeTimeFormat("en", { style: "short" });
      element.textContent = minutes ? words.format(Math.round(minutes / size), unit) : "just now";
    }
  }
}

// Changes a node in place, so that focus, typed text and open details outlast an update.
function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  if (old.hasAttribute("data-own")) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || name === "aria-busy" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  const ids = new Set([...fresh.children].map((child) => child.id));
  for (const child of [...old.children].filter((child) => child.id && !ids.has(child.id))) {
    // An answered wait keeps its place, or the next one's Approve would slide under the pointer.
    const stays = child.hasAttribute("data-keep") || (child.matches(".ask") && hasDraft(child));
    if (stays) Object.assign(child, { inert: true }).classList.add("gone");
    else child.remove();
  }
  const byId = new Map([...old.children].map((child) => [child.id, child]));
  let place = old.firstChild;
  const dropOne = () => {
    const extra = place;
    place = place.nextSibling;
    if (!extra.inert) extra.remove();
  };
  for (const child of [...fresh.childNodes]) {
    // Moving a node would take the focus from it, so what stands in its way goes instead.
    const known = child.id && byId.get(child.id);
    while (place?.inert || (known && place && !place.id)) dropOne();
    const match = child.id ? known : place?.nodeName === child.nodeName && !place.id && place;
    if (match) morph(match, child);
    if (match && match === place) place = place.nextSibling;
    else old.insertBefore(match || child, place);
  }
  while (place) dropOne();
}

const distanceToEnd = () => ($("[data-follow]")?.parentNode.getBoundingClientRect().bottom ?? 0) - innerHeight;

function goToEnd() {
  if (distanceToEnd() > 0) scrollBy(0, distanceToEnd() + 24);
}

function keepingTheEnd(change) {
  const wasAtEnd = distanceToEnd() < 80;
  change();
  if (wasAtEnd) goToEnd();
}

function show(page) {
  showTimes(page);
  document.title = page.title;
  keepingTheEnd(() => morph(document.body, page.body));
  showDraft();
  followText();
}

const parsed = async (response) => new DOMParser().parseFromString(await response.text(), "text/html");

async function refresh() {
  const mine = ++newest;
  try {
    const response = await fetch(location.href, { headers: { "If-None-Match": version }, cache: "no-store" });
    const page = await parsed(response);
    if (mine !== newest) return;
    const isGone = response.redirected || [403, 404].includes(response.status);
    if (isGone && !hasDraft(document)) return location.reload();
    $("#offline").hidden = !isGone && response.status < 400;
    if (!isGone && response.status === 200) {
      version = response.headers.get("ETag");
      show(page);
    } else {
      showTimes(document);
      followText();
    }
  } catch {
    $("#offline").hidden = false;
  }
}

// A page that is slow to make is asked for less often, so that looking at it never crowds out the runs.
async function poll() {
  const start = performance.now();
  if (!document.hidden && !$("form[aria-busy]")) await refresh();
  setTimeout(poll, Math.min(Math.max(POLL_MS, 10 * (performance.now() - start)), SLOWEST_POLL_MS));
}

function showDraft() {
  if (!$("#draft")) return;
  keepingTheEnd(() => {
    $("#draft").hidden = !draft.text;
    $("#draft .agent").textContent = draft.agent;
    $("#draft .text").textContent = draft.text;
  });
}

// While a run is at work, its text arrives word by word, and each of its steps brings the page up to date.
function followText() {
  const address = document.hidden ? undefined : $("[data-text]")?.dataset.text;
  if (stream && address) return;
  stream?.close();
  stream = null;
  draft.text = "";
  showDraft();
  if (!address) return;
  let soon;
  stream = new EventSource(address);
  stream.onmessage = ({ data }) => {
    const { agent, text } = JSON.parse(data);
    if (text) {
      draft = { agent, text: draft.text + text };
      return showDraft();
    }
    draft.text = "";
    clearTimeout(soon);
    soon = setTimeout(refresh, 30);
  };
  stream.onerror = () => {
    stream.close();
    stream = null;
  };
}

// The key makes a message that is sent twice count once, so it changes only when one has arrived.
function renewKeys() {
  for (const field of all("[name=key]")) field.value = crypto.getRandomValues(new Uint32Array(4)).join("-");
}

async function send(form, button) {
  const problem = form.querySelector(".problem");
  const body = new URLSearchParams(new FormData(form, button));
  form.setAttribute("aria-busy", "true");
  problem.textContent = "";
  try {
    const response = await fetch(form.getAttribute("action"), { method: "POST", body });
    const page = await parsed(response);
    if (!response.ok) {
      problem.textContent = page.querySelector("#problem")?.textContent ?? `The server refused this (${response.status}).`;
      return;
    }
    newest++;
    version = "";
    // Whatever was typed while this was on its way stays.
    for (const field of all("textarea", form)) field.value = field.value.replace(body.get(field.name), "");
    renewKeys();
    if (response.url !== location.href) history.pushState(null, "", response.url);
    const place = rows().indexOf(form.closest("[data-keep]"));
    show(page);
    (rows()[place] ?? form.querySelector("textarea[required]"))?.focus({ preventScroll: true });
    goToEnd();
  } catch {
    problem.textContent = "The server could not be reached. What you typed is still here.";
  } finally {
    form.removeAttribute("aria-busy");
  }
}

document.addEventListener("submit", (event) => {
  if (!event.target.hasAttribute("data-in-place")) return;
  event.preventDefault();
  if (!event.target.hasAttribute("aria-busy")) send(event.target, event.submitter);
});

// The second click of a double click could land on a wait that has just appeared.
document.addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest(".ask button")) event.preventDefault();
});

function moveBy(step) {
  const at = rows().indexOf(document.activeElement.closest("[data-row]"));
  rows()[Math.max(0, at + step)]?.focus();
}

let lastKey = "";
document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return;
  if (target.matches("input, textarea, select")) {
    if (key === "Escape") target.blur();
    if (key === "Enter" && !event.shiftKey && target.matches("textarea[required]")) {
      event.preventDefault();
      target.form.requestSubmit();
    }
    return;
  }
  const actions = {
    j: () => moveBy(1),
    k: () => moveBy(-1),
    "/": () => $("[type=search], textarea[required]")?.focus(),
    "?": () => $("#keys")?.showModal(),
  };
  const link = lastKey === "g" && all("[data-go]").find((link) => link.dataset.go === key);
  const action = link ? () => link.click() : actions[key];
  lastKey = key;
  if (action) event.preventDefault();
  action?.();
});

$("#show-keys")?.addEventListener("click", () => $("#keys").showModal());
showTimes(document);
renewKeys();
if (document.body.hasAttribute("data-live")) {
  goToEnd();
  addEventListener("popstate", () => location.reload());
  document.addEventListener("visibilitychange", () => (document.hidden ? followText() : refresh()));
  followText();
  setTimeout(poll, POLL_MS);
}
