// What the rating page and the review page share: how a change is saved, and what counts as a key.

const NO_SERVER = "The server does not answer. If it has stopped, start it again.";
const CONFLICT = 409;
const RETRY_MS = 1500;
const PAUSE_MS = 600;

export const TAB = crypto.randomUUID();
export const $ = (id) => document.getElementById(id);
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

// Screen readers announce a message each time that it is set, so set it only when it changes.
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

// An error has a `status` only if the server has answered.
export async function request(route, read, options) {
  const noServer = () => Promise.reject(new Error(NO_SERVER));
  const response = await fetch(route, options).catch(noServer);
  if (response.ok) return response[read]().catch(noServer);
  throw Object.assign(new Error(await response.text().catch(noServer)), { status: response.status });
}

// Holds the latest change to each subject, and sends it until the server has saved it.
// The browser stores a copy, which the next page at this address takes over.
export class Outbox {
  #prefix = `unsaved${location.pathname.slice(0, 9)}/`; // not the whole secret
  #entries = new Map();
  #isSending = false;

  constructor(options) {
    Object.assign(this, options); // timeoutMs, onSaved(entry, reply), onFailed(entry)
    for (const [name, stored] of Object.entries(localStorage)) {
      if (name.startsWith(this.#prefix)) this.#entries.set(name, { ...JSON.parse(stored), name, stored });
    }
    addEventListener("beforeunload", (event) => this.#entries.size && event.preventDefault());
    this.#sendAll();
  }

  get all() {
    return [...this.#entries.values()];
  }

  find(subject) {
    return this.all.find((entry) => entry.subject === subject);
  }

  // `content.version` is what the page showed before the change.
  put(subject, route, content) {
    const earlier = this.find(subject);
    this.discard(earlier);
    const body = { ...content, tab: TAB, sent_at: performance.timeOrigin + performance.now() };
    // A correction keeps the warning of the change that it replaces, until it is tried itself.
    const { problem, isRefused } = earlier ?? {};
    const entry = { name: `${this.#prefix}${TAB}/${subject}`, subject, route, body, problem, isRefused };
    this.#entries.set(entry.name, entry);
    this.#sendAll();
    this.#store(entry);
  }

  discard(entry) {
    if (entry && this.#entries.delete(entry.name)) localStorage.removeItem(entry.name);
  }

  // Wait until each change is saved, or has failed.
  async tried() {
    while (this.all.some((entry) => !entry.retryAt)) await sleep(10);
  }

  #store({ name, subject, route, body }) {
    localStorage.setItem(name, JSON.stringify({ subject, route, body }));
  }

  async #sendAll() {
    if (this.#isSending) return;
    this.#isSending = true;
    while (this.#entries.size) {
      // New changes go first, so that one that keeps failing holds up no other.
      const [next] = this.all.sort((a, b) => (a.retryAt ?? 0) - (b.retryAt ?? 0));
      const isOthersNow = next.stored && next.stored !== localStorage.getItem(next.name);
      if (isOthersNow) this.#entries.delete(next.name); // another open tab has dealt with it
      else if (next.retryAt > performance.now()) await sleep(50);
      else await this.#send(next);
    }
    this.#isSending = false;
  }

  async #send(entry) {
    const options = { method: "POST", body: JSON.stringify(entry.body), signal: AbortSignal.timeout(this.timeoutMs) };
    const reply = await request(entry.route, "json", options).catch((error) => error);
    const latest = this.#entries.get(entry.name);
    if (reply instanceof Error) {
      entry.retryAt = performance.now() + RETRY_MS;
      Object.assign(latest ?? entry, { problem: reply.message, isRefused: reply.status === CONFLICT });
      return this.onFailed(entry);
    }
    if (latest === entry) {
      this.discard(entry);
    } else if (latest) {
      latest.body.version = reply.version;
      this.#store(latest);
    }
    this.onSaved(entry, reply);
  }
}

// Keys and clicks that were meant for one screen must not land on the next.
let pausedUntil = -Infinity;

export function startPause() {
  pausedUntil = performance.now() + PAUSE_MS;
}

export async function endOfPause() {
  while (performance.now() < pausedUntil) await sleep(20);
}

// Call `act` for each press of one of `keys`, unless it is text or belongs to the browser.
export function onKeys(keys, act) {
  addEventListener("keydown", (event) => {
    const { target } = event;
    const key = event.key.toLowerCase();
    const needsAlt = event.altKey && "[]".includes(key); // on many keyboards
    if (event.isComposing || event.metaKey || ((event.altKey || event.ctrlKey) && !needsAlt)) return;
    if (target.matches("textarea")) return key === "escape" && target.blur();
    if (target.matches("button, select, video") && ["enter", " "].includes(key)) return;
    // A closed drop-down would take these keys as a choice.
    if (target.matches("select") && /^(.|arrow.*|page.*|home|end)$/.test(key)) event.preventDefault();
    if (!keys.includes(key)) return;
    event.preventDefault();
    target.blur(); // or the next Enter would press a button that the person has left
    if (!event.repeat || key.startsWith("arrow")) act(key);
  });
  addEventListener("click", (event) => event.detail && event.target.closest("button")?.blur());
}
