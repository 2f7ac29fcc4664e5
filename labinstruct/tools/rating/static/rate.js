const SAVE_TIMEOUT_MS = 5000;
const LOAD_TIMEOUT_MS = 120_000;
const RETRY_MS = 1500;
const TYPING_PAUSE_MS = 600;
const NO_SERVER = "The server does not answer. If it has stopped, start it again and open its new address.";

const $ = (id) => document.getElementById(id);
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const video = $("video");

let rater;
let states = []; // of each video: "unfinished", "rated" or "skipped"
let position = -1;
let instruction = "";
let fps = 1;
let items = []; // empty unless the video is on screen, so that no key can answer for it unseen
let current = 0; // the selected question; none is selected at items.length
let language = localStorage.language ?? "en";
let loading = new AbortController();
let ignored = ""; // why the last key did nothing
let ignoredAt = -Infinity;
let usesKeys = false;

async function request(route, read, options) {
  const noServer = () => Promise.reject(new Error(NO_SERVER));
  const response = await fetch(route, options).catch(noServer);
  if (!response.ok) throw new Error(await response.text().catch(noServer));
  return response[read]().catch(noServer);
}

function post(route, content) {
  const body = JSON.stringify({ ...content, sent_at: performance.timeOrigin + performance.now() });
  return request(route, "json", { method: "POST", body, signal: AbortSignal.timeout(SAVE_TIMEOUT_MS) });
}

// Saving. A key is tied to its video and question at once, and is sent until the server has saved it.

const answers = new Map(); // the latest answer that this page gave to each question
const keyOf = (at, index) => `${at}/${index}`;
const unsaved = () => [...answers.values()].filter((each) => !each.saved);
let isSaving = false;

function answer(verdict, index = current) {
  if (!items.length) return ignore("That key was ignored, because the video was not on screen.");
  if (!items[index]) return ignore("That key was ignored, because no question is selected.");
  // A correction keeps the warning of the answer that it replaces, until it is saved itself.
  const problem = answers.get(keyOf(position, index))?.problem;
  answers.set(keyOf(position, index), { position, index, qa_id: items[index].id, verdict, problem });
  select(index + 1);
  save();
}

function ignore(reason) {
  ignored = reason;
  ignoredAt = performance.now();
  draw();
}

async function save() {
  if (isSaving) return;
  isSaving = true;
  while (unsaved().length) {
    // New answers go first, so that one that keeps failing holds up no other.
    const [next] = unsaved().sort((a, b) => (a.retryAt ?? 0) - (b.retryAt ?? 0));
    if (next.retryAt > performance.now()) await sleep(50);
    else await send(next);
  }
  isSaving = false;
}

async function send(given) {
  try {
    const { state } = await post(`videos/${given.position}`, { qa_id: given.qa_id, verdict: given.verdict });
    states[given.position] = state;
    Object.assign(given, { saved: true, problem: undefined });
  } catch (error) {
    Object.assign(given, { problem: error.message, retryAt: performance.now() + RETRY_MS });
  }
  draw();
}

// Loading

function cover(text, ...buttons) {
  $("cover").hidden = !text;
  $("why").textContent = text;
  for (const id of ["reload", "skip"]) $(id).hidden = !buttons.includes(id);
}

function showItems(shown) {
  items = shown;
  $("items").replaceChildren(...items.map(() => $("item").content.cloneNode(true)));
  const open = items.findIndex((_, index) => !answerTo(index).verdict);
  current = open < 0 ? items.length : open;
  draw();
  for (const id of ["reading", "instruction", "checklist"]) $(id).scrollTop = 0;
  if (open > 0) scrollToCurrent();
}

async function show(target) {
  if (!states.length) return;
  loading.abort();
  const { signal } = (loading = new AbortController());
  position = (target + states.length) % states.length;
  // The server's copy of these is about to be loaded, and another tab may have changed it.
  for (const [key, given] of answers) if (given.saved) answers.delete(key);
  instruction = ignored = "";
  cover("The video is loading.");
  showItems([]);
  URL.revokeObjectURL(video.src);
  video.removeAttribute("src");
  video.load();
  try {
    await load(signal);
  } catch (error) {
    if (!signal.aborted) cover(`This video was not loaded. ${error.message}`, "reload");
  }
}

async function load(signal) {
  const options = { signal: AbortSignal.any([signal, AbortSignal.timeout(LOAD_TIMEOUT_MS)]) };
  const found = await request(`videos/${position}`, "json", options);
  signal.throwIfAborted();
  ({ instruction, fps } = found);
  // An answer that was saved while this reply was on its way has brought a newer state.
  if (![...answers.values()].some((each) => each.position === position && each.saved)) states[position] = found.state;
  draw();
  if (found.why_skipped) return cover(`This video is skipped, because ${found.why_skipped}. Go on to the next one.`);

  // Fetch the whole file, so that the browser can seek to any frame.
  const file = await request(`videos/${position}/file`, "blob", options);
  signal.throwIfAborted();
  video.src = URL.createObjectURL(file);
  await new Promise((resolve) => video.addEventListener("loadeddata", resolve, { once: true, signal }));
  // If the rater is typing ahead, the rest of those keys must not land on the first questions.
  while (performance.now() < ignoredAt + TYPING_PAUSE_MS) await sleep(50);
  if (signal.aborted || video.error) return;
  cover("");
  showItems(found.items);
}

function showUnfinished() {
  // The answers on screen count, even if the last of them are still on their way to the server.
  const isAnswered = items.length && items.every((_, index) => answerTo(index).verdict);
  const open = [...states.keys()].filter((at) => states[at] === "unfinished" && !(at === position && isAnswered));
  const next = open.find((at) => at > position) ?? open[0];
  if (next !== undefined || position < 0) show(next ?? 0);
}

async function skip() {
  const { signal } = loading;
  const at = position;
  try {
    states[at] = (await post(`videos/${at}/skip`, {})).state;
    if (signal.aborted) return draw();
    cover("This video is skipped, because this browser cannot play it.", "reload");
    draw();
    showUnfinished();
  } catch (error) {
    if (!signal.aborted) cover(`This video was not skipped. ${error.message}`, "reload", "skip");
  }
}

async function start() {
  try {
    ({ rater, states } = await request("videos", "json", { signal: AbortSignal.timeout(LOAD_TIMEOUT_MS) }));
    showUnfinished();
  } catch (error) {
    cover(error.message, "reload");
  }
}

// Drawing

const answerTo = (index) => answers.get(keyOf(position, index)) ?? { verdict: items[index].verdict, saved: true };
const count = (state) => states.filter((each) => each === state).length;
const plural = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;

// Screen readers announce a message each time that it is set, so set it only when it changes.
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function draw() {
  if (!states.length) return;
  const skipped = count("skipped") ? `, ${count("skipped")} skipped` : "";
  setText($("position"), `Video ${position + 1} of ${states.length}`);
  setText($("progress"), `${count("rated")} finished by ${rater}${skipped}`);
  $("bar").value = 1 - count("unfinished") / states.length;
  setText($("instruction"), instruction);
  $("language").firstChild.textContent = language === "en" ? "中文 " : "English ";
  items.forEach(drawItem);
  for (const [id, text] of Object.entries({ problem: problemText(), finished: finishedText() })) {
    setText($(id), text);
    $(id).hidden = !text;
  }
  setText($("notice"), ignored || noticeText());
  $("notice").classList.toggle("ignored", Boolean(ignored));
}

function drawItem(item, index) {
  const row = $("items").children[index];
  const { verdict, saved, problem } = answerTo(index);
  row.ariaCurrent = index === current;
  row.lang = item[language] ? language : "en";
  setText(row.querySelector("p"), `${index + 1}. ${item[row.lang]}`);
  setText(row.querySelector("small"), problem ? "Not saved" : "");
  for (const button of row.querySelectorAll("button")) {
    button.ariaPressed = button.value === verdict && Boolean(saved);
    button.classList.toggle("unsaved", button.value === verdict && !saved);
  }
}

function problemText() {
  const { problem } = unsaved().find((each) => each.problem) ?? {};
  if (!problem) return "";
  const byVideo = Map.groupBy(unsaved(), (each) => each.position);
  const places = [...byVideo].map(([at, given]) => {
    const numbers = given.map((each) => each.index + 1).sort((a, b) => a - b);
    return `video ${at + 1}, question ${numbers.join(", ")}`;
  });
  return `These answers are not saved: ${places.join("; ")}. ${problem} This page keeps trying, but a new page needs them again.`;
}

function finishedText() {
  if (count("unfinished") || unsaved().length) return "";
  const except = count("skipped") ? ` except for ${count("skipped")} skipped` : "";
  return `Every video is rated${except}, and all answers are saved. You can close this page.`;
}

function noticeText() {
  if (unsaved().length && !problemText()) return `Saving ${plural(unsaved().length, "answer")}.`;
  if (!items.length) return "";
  const open = [...items.keys()].filter((index) => !answerTo(index).verdict);
  if (!open.length) return "All questions about this video are answered.";
  const first = open[0] < current ? ` Question ${open[0] + 1} has no answer.` : "";
  return `${plural(open.length, "question")} left.${first}`;
}

// Controls

function select(index) {
  current = index;
  ignored = "";
  draw();
}

function move(by) {
  if (items.length) select(Math.max(0, Math.min(current + by, items.length - 1)));
}

function scrollToCurrent() {
  $("items").children[Math.min(current, items.length - 1)]?.scrollIntoView({ block: "nearest" });
}

const frame = () => Math.floor(video.currentTime * fps + 1e-3);

function step(frames) {
  if (!video.duration) return;
  video.pause();
  const last = Math.round(video.duration * fps) - 1;
  // Seek to the middle of the frame, so that rounding cannot show a neighbouring frame.
  video.currentTime = (Math.max(0, Math.min(frame() + frames, last)) + 0.5) / fps;
}

const actions = {
  language() {
    language = language === "en" ? "zh" : "en";
    draw();
    localStorage.language = language;
  },
  previous: () => show(position - 1),
  next: () => show(position + 1),
  unfinished: showUnfinished,
  reload: () => (states.length ? show(position) : start()),
  skip,
  back: () => step(-1),
  forward: () => step(1),
  play: () => (video.paused ? video.play().catch(() => {}) : video.pause()),
};

const questionKeys = {
  y: () => answer("yes"),
  n: () => answer("no"),
  u: () => answer("unjudgeable"),
  arrowup: () => move(-1),
  arrowdown: () => move(1),
};

const keys = {
  ...questionKeys,
  l: actions.language,
  "[": actions.previous,
  "]": actions.next,
  " ": actions.play,
  enter: actions.unfinished,
  arrowleft: actions.back,
  arrowright: actions.forward,
};

addEventListener("keydown", (event) => {
  const key = event.key.toLowerCase();
  if (!keys[key] || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.target.matches("button") && (key === "enter" || key === " ")) return;
  event.preventDefault();
  if (event.repeat && !key.startsWith("arrow")) return;
  keys[key]();
  if (questionKeys[key]) {
    // Otherwise, the next Enter would press a button of a question that the rater has left.
    document.activeElement.blur();
    scrollToCurrent();
    usesKeys = true;
  }
});

// A message that appears must not cover the question that the next key answers.
addEventListener("pointerdown", () => (usesKeys = false));
new ResizeObserver(() => usesKeys && scrollToCurrent()).observe(document.querySelector("footer"));

// A clicked button gives up the focus, so that Enter and Space keep their usual meanings.
addEventListener("click", (event) => event.detail && event.target.closest("button")?.blur());
for (const [id, action] of Object.entries(actions)) $(id).addEventListener("click", action);

// A click does not scroll, because the second half of a double click would hit another question.
for (const type of ["click", "focusin"]) {
  $("items").addEventListener(type, ({ target }) => {
    const index = [...$("items").children].indexOf(target.closest("li"));
    const verdict = type === "click" && target.closest("button")?.value;
    if (verdict) answer(verdict, index);
    else if (index >= 0) select(index);
  });
}

// The browser's own controls would cover the bench in a paused video.
$("scrub").addEventListener("input", () => step(Math.floor($("scrub").value * video.duration * fps) - frame()));
video.addEventListener("timeupdate", () => {
  $("frame").textContent = `Frame ${frame() + 1}`;
  $("scrub").value = video.currentTime / video.duration || 0;
});
video.addEventListener("error", () => {
  cover("This browser cannot play this video. Try a browser that plays H.264, or skip the video.", "reload", "skip");
  showItems([]);
});
addEventListener("beforeunload", (event) => unsaved().length && event.preventDefault());

start();
