const $ = (id) => document.getElementById(id);
const video = $("video");

let rater, done, position, sheet;
let current = 0;
let language = localStorage.language ?? "en";

// One thing at a time, in the order asked, so that a quick key never lands on the wrong question.
let queue = Promise.resolve();
function inTurn(action) {
  queue = queue.then(action).catch((error) => complain(error.message));
}

function complain(text) {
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

async function show(wanted) {
  position = (wanted + done.length) % done.length;
  sheet = { instruction: "", fps: 1, items: [] }; // all that is shown if it cannot be loaded
  URL.revokeObjectURL(video.src);
  video.removeAttribute("src");
  video.load();
  complain("");
  try {
    // As a whole file, in which the browser can seek to any frame.
    const file = await (await request(`videos/${position}/file`)).blob();
    sheet = await (await request(`videos/${position}`)).json();
    video.src = URL.createObjectURL(file);
  } finally {
    current = Math.max(0, sheet.items.findIndex((item) => !item.verdict));
    $("items").replaceChildren(...sheet.items.map(() => $("item").content.cloneNode(true)));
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
  $("instruction").textContent = sheet.instruction;
  $("language").firstChild.textContent = language === "en" ? "中文 " : "English ";
  sheet.items.forEach((item, index) => {
    const row = $("items").children[index];
    row.ariaCurrent = index === current;
    row.lang = item[language] ? language : "en";
    row.querySelector("p").textContent = `${index + 1}. ${item[row.lang]}`;
    for (const button of row.querySelectorAll("button")) button.ariaPressed = button.value === item.verdict;
  });
  $("items").children[current]?.scrollIntoView({ block: "nearest" });
}

function choose(index) {
  current = Math.max(0, Math.min(index, sheet.items.length - 1));
  draw();
}

// An answer is shown only once it is on the disk.
async function answer(verdict, index = current) {
  const item = sheet.items[index];
  if (!item) return;
  const body = JSON.stringify({ qa_id: item.id, verdict });
  await request(`videos/${position}`, { method: "POST", body }).catch((error) => {
    throw new Error(`That answer was not saved. ${error.message}`);
  });
  complain("");
  item.verdict = verdict;
  done[position] = sheet.items.every((each) => each.verdict);
  choose(index + 1);
}

const frame = () => Math.floor(video.currentTime * sheet.fps + 1e-3);

function step(frames) {
  if (!video.duration) return;
  video.pause();
  const last = Math.round(video.duration * sheet.fps) - 1;
  // To the middle of a frame, where no rounding can show its neighbour.
  video.currentTime = (Math.max(0, Math.min(frame() + frames, last)) + 0.5) / sheet.fps;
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

for (const [id, action] of Object.entries(actions)) $(id).addEventListener("click", () => inTurn(action));

$("items").addEventListener("click", ({ target }) => {
  const index = [...$("items").children].indexOf(target.closest("li"));
  const verdict = target.closest("button")?.value;
  const clicked = sheet;
  inTurn(() => sheet === clicked && (verdict ? answer(verdict, index) : choose(index)));
});

// Caught on the way down, before the slider or a focused button acts on the key.
function onKey(event) {
  const key = event.key.toLowerCase();
  if (!keys[key] || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  event.stopPropagation();
  const held = event.repeat && !key.startsWith("arrow");
  if (event.type === "keydown" && !held) inTurn(keys[key]);
}
addEventListener("keydown", onKey, true);
addEventListener("keyup", onKey, true);

// The browser's own controls would cover the bench in a paused video.
$("scrub").addEventListener("input", () => step(Math.floor($("scrub").value * video.duration * sheet.fps) - frame()));
video.addEventListener("timeupdate", () => {
  $("frame").textContent = `Frame ${frame() + 1}`;
  $("scrub").value = video.currentTime / video.duration || 0;
});
video.addEventListener("error", () => complain("This browser cannot play this video. It should be H.264 in MP4."));

inTurn(async () => {
  ({ rater, done } = await (await request("videos")).json());
  position = -1;
  await showUnfinished();
});
