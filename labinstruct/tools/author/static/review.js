import { $, Outbox, TAB, endOfPause, onKeys, request, setText, startPause } from "./shared.js";

const TIMEOUT_MS = 30_000;

let overview;
let position = 0;
let task; // the task on screen, with the edits
let rows = []; // its questions in the order shown, each with its element
let current = 0;
let isBusy = true; // keys are ignored between two tasks, so that none is decided unseen
let loadProblem = "";

const routeOf = (id) => `tasks/${encodeURIComponent(id)}`;
const get = (route, read) => request(route, read, { signal: AbortSignal.timeout(TIMEOUT_MS) });

// Saving. A change carries the whole task.

const outbox = new Outbox({
  timeoutMs: TIMEOUT_MS,
  onSaved({ subject, body }, { version, state, flags, notes }) {
    overview?.states.splice(overview.ids.indexOf(subject), 1, state);
    const isOnScreen = task?.id === subject && [TAB, task.tab].includes(body.tab);
    if (isOnScreen) Object.assign(task, { version, state, flags, notes, wasSaved: true });
    draw();
  },
  onFailed: () => draw(),
});

// The Chinese text belongs to the wording that the page got.
function toSave({ item, question, wording }) {
  if (question.value === wording) return item;
  return { ...item, question: question.value.replace(/\s+/g, " "), question_zh: null };
}

function save(decision) {
  const kept = rows.filter((row) => !row.isRemoved && row.question.value.trim());
  const items = kept.sort((a, b) => a.place - b.place).map(toSave);
  // An edit ends an approval, but not a rejection that still waits for the server.
  const waiting = outbox.find(task.id);
  if (waiting?.body.decision === "rejected" && !waiting.isRefused) decision ??= "rejected";
  outbox.put(task.id, routeOf(task.id), { version: task.version, instruction: $("instruction").value, items, decision });
  draw();
}

const failed = () => (task && outbox.find(task.id)) ?? outbox.all.find((entry) => entry.problem);

// Moving between tasks. A task whose changes are not saved stays on screen.

async function leave(target) {
  setBusy(true);
  await outbox.tried();
  if (!(task && outbox.find(task.id))) await show(target());
  setBusy(false);
}

function setBusy(value) {
  isBusy = $("task").inert = value;
  draw();
}

function decide(decision) {
  save(decision);
  startPause(); // the second half of a double click must not decide the next task
  leave(nextOpen);
}

function nextOpen() {
  const later = overview.states.indexOf("open", position + 1);
  const open = later < 0 ? overview.states.indexOf("open") : later;
  return open < 0 ? undefined : open;
}

async function show(target) {
  if (target === undefined) return;
  const at = (target + overview.ids.length) % overview.ids.length;
  let found, media;
  try {
    found = await get(routeOf(overview.ids[at]), "json");
    media = await get(`${routeOf(found.id)}/${found.has_clip ? "clip" : "picture"}`, "blob");
    loadProblem = "";
  } catch (error) {
    loadProblem = error.message;
    if (!error.status) return; // without a server, the task on screen stays
  }
  await endOfPause();
  position = at;
  task = media && { ...found, ...outbox.find(found.id)?.body };
  rows = [];
  $("scene").hidden = $("checklist").hidden = $("state").hidden = !task;
  if (task) showTask(media);
}

function showTask(media) {
  overview.states[position] = task.state;
  const [shown, other] = task.has_clip ? [$("clip"), $("picture")] : [$("picture"), $("clip")];
  URL.revokeObjectURL(shown.src);
  Object.assign(shown, { src: URL.createObjectURL(media), hidden: false });
  other.hidden = true;
  $("about").textContent = [task.id, task.level, task.synthetic && "drawn by an image model"].filter(Boolean).join(" · ");
  $("instruction").value = task.instruction;
  $("items").replaceChildren();
  const isFlagged = (item) => Object.hasOwn(task.flags, item.qa_id);
  task.items.toSorted((a, b) => isFlagged(b) - isFlagged(a)).forEach(addRow);
  for (const id of ["task", "scene", "checklist"]) $(id).scrollTop = 0;
  current = 0;
}

// The checklist

function addRow(item) {
  const element = $("item").content.firstElementChild.cloneNode(true);
  const [question, dimension, importance] = element.querySelectorAll("textarea, select");
  dimension.append(...overview.dimensions.map((name) => new Option(name)));
  importance.append(...overview.importances.map((name) => new Option(name)));
  question.value = item.question;
  question.oninput = () => save();
  const row = { item, element, question, dimension, importance, wording: question.value, place: task.items.indexOf(item) };
  for (const key of ["dimension", "importance"]) {
    row[key].value = item[key];
    row[key].oninput = () => {
      item[key] = row[key].value;
      save();
    };
  }
  const index = rows.push(row) - 1;
  element.addEventListener("focusin", () => select(index));
  // A note that appears above may move another question under the second half of a double click.
  element.querySelector("button").onclick = (event) => event.detail > 1 || toggleRemoved(row);
  $("items").append(element);
}

function addQuestion() {
  const number = 1 + Math.max(0, ...task.items.map((item) => Number(item.qa_id.match(/\d*$/)[0])));
  const qa_id = `q${String(number).padStart(2, "0")}`;
  const item = { qa_id, dimension: "Action Fidelity", importance: "standard", question: "" };
  task.items.push(item);
  addRow(item);
  rows.at(-1).question.focus();
}

function toggleRemoved(row) {
  row.isRemoved = !row.isRemoved;
  save();
}

function cycle(choices) {
  choices.selectedIndex = (choices.selectedIndex + 1) % choices.length;
  choices.oninput();
}

function select(index) {
  current = Math.max(0, Math.min(rows.length - 1, index));
  draw();
}

// Drawing

function draw() {
  const { problem, isRefused, subject } = failed() ?? {};
  const whose = subject === task?.id ? "Your change" : `Your change to ${subject}`;
  const remedy = isRefused ? "" : " This page keeps trying.";
  setText($("why"), problem ? `${whose} is not saved. ${problem}${remedy}` : loadProblem);
  $("problem").hidden = !$("why").textContent;
  $("discard").hidden = !isRefused;
  setText($("saving"), problem ? "Not saved" : outbox.all.length ? "Saving" : task?.wasSaved ? "Saved" : "");
  if (!overview) return;
  const count = (state) => overview.states.filter((each) => each === state).length;
  setText($("position"), `Task ${position + 1} of ${overview.ids.length}`);
  setText($("progress"), `${count("approved")} approved, ${count("rejected")} rejected, ${count("open")} open`);
  if (!task) return;
  $("state").textContent = $("state").className = task.state;
  $("notes").replaceChildren(...task.notes.map((textContent) => Object.assign(document.createElement("li"), { textContent })));
  rows.forEach(({ item, element, isRemoved }, index) => {
    element.ariaCurrent = index === current;
    element.classList.toggle("removed", Boolean(isRemoved));
    element.querySelector("button").textContent = isRemoved ? "Restore" : "Remove";
    element.querySelector("small").textContent = Object.hasOwn(task.flags, item.qa_id) ? task.flags[item.qa_id] : "";
  });
}

// Keys and buttons

const MOVES = {
  "[": () => leave(() => position - 1),
  "]": () => leave(() => position + 1),
};
const QUESTION_KEYS = {
  d: () => cycle(rows[current].dimension),
  i: () => cycle(rows[current].importance),
  x: () => toggleRemoved(rows[current]),
  enter: () => rows[current].question.focus(),
  arrowup: () => select(current - 1),
  arrowdown: () => select(current + 1),
};
const KEYS = {
  ...MOVES,
  ...QUESTION_KEYS,
  a: () => decide("approved"),
  r: () => decide("rejected"),
  e: () => $("instruction").focus(),
  n: addQuestion,
  " ": () => task.has_clip && ($("clip").paused ? $("clip").play() : $("clip").pause()),
};

function press(key) {
  const isIgnored = isBusy || !(task || MOVES[key]);
  setText($("notice"), isIgnored ? "That was ignored, because the page was saving or loading." : "");
  if (isIgnored) return startPause();
  KEYS[key]();
  if (QUESTION_KEYS[key]) rows[current].element.scrollIntoView({ block: "nearest" });
}

onKeys(Object.keys(KEYS), press);
for (const [id, key] of Object.entries({ previous: "[", next: "]", approve: "a", reject: "r", add: "n" })) {
  $(id).onclick = (event) => (event.detail < 2 || MOVES[key]) && press(key);
}
$("instruction").oninput = () => save();
$("discard").onclick = async () => {
  if (isBusy) return;
  outbox.discard(failed());
  await leave(() => position);
};

try {
  const resumed = outbox.all[0]?.subject;
  await outbox.tried();
  overview = await get("tasks", "json");
  const first = [overview.ids.indexOf(resumed), overview.states.indexOf("open"), 0];
  await leave(() => first.find((at) => at >= 0));
} catch (error) {
  loadProblem = error.message;
  draw();
}
