const $ = (id) => document.getElementById(id);
const video = $("video");

let rater, done, position, questions;
let current = 0;
let language = localStorage.language ?? "en";

// Actions run one at a time and in order, so that a fast key press never answers the wrong question.
let queue = Promise.resolve();
function enqueue(action) {
  queue = queue.then(action).catch((error) => showError(error.message));
}

function showError(text) {
  $("problem").textContent = text;
  $("problem").hidden = !text;
}

async function request(route, options) {
  const response = await fetch(route, options).catch(() => {
    throw new Error("The server does not answer. Start `labinstruct rate` again, and open its new address.");
  });
  if (!response.ok) throw new Error(await response.text());
  return response;
}

async function show(target) {
  position = (target + done.length) % done.length;
  questions = { instruction: "", fps: 1, items: [] }; // shown if loading fails
  URL.revokeObjectURL(video.src);
  video.removeAttribute("src");
  video.load();
  showError("");
  try {
    // Fetch the whole file, so that the browser can seek to any frame.
    const file = await (await request(`videos/${position}/file`)).blob();
    questions = await (await request(`videos/${position}`)).json();
    video.src = URL.createObjectURL(file);
  } finally {
    current = Math.max(0, questions.items.findIndex((item) => !item.verdict));
    $("items").replaceChildren(...questions.items.map(() => $("item").content.cloneNode(true)));
    draw();
  }
}

function showUnfinished() {
  const later = done.indexOf(false, position + 1);
  const next = later < 0 ? done.indexOf(false) : later;
  return show(next < 0 ? Math.max(position, 0) : next);
}

function draw() {
  const finished = done.filter(Boolean).length;
  $("position").textContent = `Video ${position + 1} of ${done.length}`;
  $("progress").textContent = `${finished} finished by ${rater}`;
  $("bar").value = finished / done.length;
  $("finished").hidden = finished < done.length;
  $("instruction").textContent = questions.instruction;
  $("language").firstChild.textContent = language === "en" ? "中文 " : "English ";
  questions.items.forEach((item, index) => {
    const row = $("items").children[index];
    row.ariaCurrent = index === current;
    row.lang = item[language] ? language : "en";
    row.querySelector("p").textContent = `${index + 1}. ${item[row.lang]}`;
    for (const button of row.querySelectorAll("button")) button.ariaPressed = button.value === item.verdict;
  });
  $("items").children[current]?.scrollIntoView({ block: "nearest" });
}

function choose(index) {
  current = Math.max(0, Math.min(index, questions.items.length - 1));
  draw();
}

// An answer is shown only after the server has saved it.
async function answer(verdict, index = current) {
  const item = questions.items[index];
  if (!item) return;
  const body = JSON.stringify({ qa_id: item.id, verdict });
  await request(`videos/${position}`, { method: "POST", body }).catch((error) => {
    throw new Error(`That answer was not saved. ${error.message}`);
  });
  showError("");
  item.verdict = verdict;
  done[position] = questions.items.every((each) => each.verdict);
  choose(index + 1);
}

const frame = () => Math.floor(video.currentTime * questions.fps + 1e-3);

function step(frames) {
  if (!video.duration) return;
  video.pause();
  const last = Math.round(video.duration * questions.fps) - 1;
  // Seek to the middle of the frame, so that rounding cannot show a neighbouring frame.
  video.currentTime = (Math.max(0, Math.min(frame() + frames, last)) + 0.5) / questions.fps;
}

const actions = {
  language() {
    localStorage.language = language = language === "en" ? "zh" : "en";
    draw();
  },
  previous: () => show(position - 1),
  next: () => show(position + 1),
  unfinished: showUnfinished,
  back: () => step(-1),
  forward: () => step(1),
  play: () => void (video.paused ? video.play().catch(() => {}) : video.pause()),
};

const keys = {
  y: () => answer("yes"),
  n: () => answer("no"),
  u: () => answer("unjudgeable"),
  l: actions.language,
  "[": actions.previous,
  "]": actions.next,
  " ": actions.play,
  enter: actions.unfinished,
  arrowleft: actions.back,
  arrowright: actions.forward,
  arrowup: () => choose(current - 1),
  arrowdown: () => choose(current + 1),
};

for (const [id, action] of Object.entries(actions)) $(id).addEventListener("click", () => enqueue(action));

$("items").addEventListener("click", ({ target }) => {
  const index = [...$("items").children].indexOf(target.closest("li"));
  const verdict = target.closest("button")?.value;
  const clicked = questions;
  enqueue(() => questions === clicked && (verdict ? answer(verdict, index) : choose(index)));
});

// Handle keys in the capture phase, before the slider or a focused button acts on the key.
function onKey(event) {
  const key = event.key.toLowerCase();
  if (!keys[key] || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  event.stopPropagation();
  const held = event.repeat && !key.startsWith("arrow");
  if (event.type === "keydown" && !held) enqueue(keys[key]);
}
addEventListener("keydown", onKey, true);
addEventListener("keyup", onKey, true);

// The browser's own controls would cover the bench in a paused video.
$("scrub").addEventListener("input", () => step(Math.floor($("scrub").value * video.duration * questions.fps) - frame()));
video.addEventListener("timeupdate", () => {
  $("frame").textContent = `Frame ${frame() + 1}`;
  $("scrub").value = video.currentTime / video.duration || 0;
});
video.addEventListener("error", () => showError("This browser cannot play this video. It should be H.264 in MP4."));

enqueue(async () => {
  ({ rater, done } = await (await request("videos")).json());
  position = -1;
  await showUnfinished();
});
