import { $, Outbox, endOfPause, onKeys, request, setText, startPause } from "./shared.js";

const SAVE_TIMEOUT_MS = 5000;
const LOAD_TIMEOUT_MS = 120_000;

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
let usesKeys = false;

// Saving. A key is tied to its video and question at once.

const saved = new Map(); // the verdicts that were saved since this video began to load
const subjectOf = (index) => `${position}/${items[index].id}`;
const savedVerdict = (index) => saved.get(subjectOf(index))?.verdict ?? items[index].verdict;

const outbox = new Outbox({
  timeoutMs: SAVE_TIMEOUT_MS,
  onSaved({ subject, body }, { state }) {
    if (states.length) states[body.position] = state;
    saved.set(subject, body);
    draw();
  },
  onFailed: draw,
});

function answer(verdict, index = current) {
  if (!items.length) return ignore("That key was ignored, because the video was not on screen.");
  if (!items[index]) return ignore("That key was ignored, because no question is selected.");
  const version = outbox.find(subjectOf(index))?.body.version ?? savedVerdict(index) ?? "";
  outbox.put(subjectOf(index), `videos/${position}`, { position, index, qa_id: items[index].id, verdict, version });
  select(index + 1);
}

function ignore(reason) {
  ignored = reason;
  startPause();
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
  saved.clear(); // the server's copy is about to be loaded, and another tab may have changed it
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
  if (![...saved.values()].some((each) => each.position === position)) states[position] = found.state;
  draw();
  if (found.why_skipped) return cover(`This video is skipped, because ${found.why_skipped}. Go on to the next one.`);

  // Fetch the whole file, so that the browser can seek to any frame.
  const file = await request(`videos/${position}/file`, "blob", options);
  signal.throwIfAborted();
  video.src = URL.createObjectURL(file);
  await new Promise((resolve) => video.addEventListener("loadeddata", resolve, { once: true, signal }));
  await endOfPause();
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
    const options = { method: "POST", signal: AbortSignal.timeout(SAVE_TIMEOUT_MS) };
    states[at] = (await request(`videos/${at}/skip`, "json", options)).state;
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
    await outbox.tried();
    ({ rater, states } = await request("videos", "json", { signal: AbortSignal.timeout(LOAD_TIMEOUT_MS) }));
    showUnfinished();
  } catch (error) {
    cover(error.message, "reload");
  }
}

// Drawing

function answerTo(index) {
  const waiting = outbox.find(subjectOf(index));
  return { verdict: waiting?.body.verdict ?? savedVerdict(index), isSaved: !waiting, problem: waiting?.problem };
}

const count = (state) => states.filter((each) => each === state).length;
const plural = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;

function draw() {
  if (!states.length) return;
  const skipped = count("skipped") ? `, ${count("skipped")} skipped` : "";
  setText($("position"), `Video ${position + 1} of ${states.length}`);
  setText($("progress"), `${count("rated")} finished by ${rater}${skipped}`);
  $("bar").value = 1 - count("unfinished") / states.length;
  setText($("instruction"), instruction);
  $("language").firstChild.textContent = language === "en" ? "中文 " : "English ";
  items.forEach(drawItem);
  setText($("unsaved"), problemText());
  setText($("finished"), finishedText());
  $("problem").hidden = !problemText();
  $("finished").hidden = !finishedText();
  $("discard").hidden = !outbox.all.some((each) => each.isRefused);
  setText($("notice"), ignored || noticeText());
  $("notice").classList.toggle("ignored", Boolean(ignored));
}

function drawItem(item, index) {
  const row = $("items").children[index];
  const { verdict, isSaved, problem } = answerTo(index);
  row.ariaCurrent = index === current;
  row.lang = item[language] ? language : "en";
  setText(row.querySelector("p"), `${index + 1}. ${item[row.lang]}`);
  setText(row.querySelector("small"), problem ? "Not saved" : "");
  for (const button of row.querySelectorAll("button")) {
    button.ariaPressed = button.value === verdict && isSaved;
    button.classList.toggle("unsaved", button.value === verdict && !isSaved);
  }
}

function problemText() {
  const { problem, isRefused } = outbox.all.find((each) => each.problem) ?? {};
  if (!problem) return "";
  const byVideo = Map.groupBy(outbox.all.map((each) => each.body), (each) => each.position);
  const places = [...byVideo].map(([at, given]) => {
    const numbers = given.map((each) => each.index + 1).sort((a, b) => a - b);
    return `video ${at + 1}, question ${numbers.join(", ")}`;
  });
  return `These answers are not saved: ${places.join("; ")}. ${problem}${isRefused ? "" : " This page keeps trying."}`;
}

function finishedText() {
  if (count("unfinished") || outbox.all.length) return "";
  const except = count("skipped") ? ` except for ${count("skipped")} skipped` : "";
  return `Every video is rated${except}, and all answers are saved. You can close this page.`;
}

function noticeText() {
  if (outbox.all.length && !problemText()) return `Saving ${plural(outbox.all.length, "answer")}.`;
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
  discard() {
    for (const each of outbox.all) if (each.isRefused) outbox.discard(each);
    show(position);
  },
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

onKeys(Object.keys(keys), (key) => {
  keys[key]();
  if (questionKeys[key]) {
    scrollToCurrent();
    usesKeys = true;
  }
});

// A message that appears must not cover the question that the next key answers.
addEventListener("pointerdown", () => (usesKeys = false));
new ResizeObserver(() => usesKeys && scrollToCurrent()).observe(document.querySelector("footer"));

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

start();
