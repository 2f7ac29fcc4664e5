const NO_SERVER = "The server does not answer. Is `labinstruct author --review` still running?";
const TIMEOUT_MS = 30_000;
const $ = (id) => document.getElementById(id);

let overview;
let position = 0;
let task; // the task on screen, with the edits
let rows = []; // its questions in the order shown, each with its element
let current = 0;
let isBusy = true; // keys are ignored between two tasks, so that none is decided unseen
let isUnsaved = false;
let lastSave = Promise.resolve(true);

async function request(route, read, options) {
  const noServer = () => Promise.reject(new Error(NO_SERVER));
  const response = await fetch(route, { ...options, signal: AbortSignal.timeout(TIMEOUT_MS) }).catch(noServer);
  if (!response.ok) throw new Error(await response.text().catch(noServer));
  return response[read]().catch(noServer);
}

function report(problem) {
  $("problem").hidden = !problem;
  $("problem").textContent = problem;
}

// Saving. One request is sent at a time, and it carries all edits so far.

function edited() {
  isUnsaved = true;
  $("saving").textContent = "Saving";
  save();
}

function save(decision) {
  return (lastSave = lastSave.then(() => !(isUnsaved || decision) || send(decision)));
}

async function send(decision) {
  const items = task.items.filter((item) => !item.removed && item.question.trim());
  const body = JSON.stringify({ version: task.version, instruction: $("instruction").value, items, decision });
  const hadEdits = isUnsaved;
  isUnsaved = false;
  try {
    const { version, state, flags, notes } = await request(`tasks/${position}`, "json", { method: "POST", body });
    Object.assign(task, { version, state, flags, notes });
    report("");
    if (!isUnsaved) $("saving").textContent = "Saved";
    draw();
    return true;
  } catch (error) {
    isUnsaved ||= hadEdits;
    $("saving").textContent = "Not saved";
    report(error.message);
    return false;
  }
}

// Moving between tasks. A task whose edits cannot be saved stays on screen.

async function leave(decision, target) {
  if (isBusy) return;
  isBusy = $("task").inert = true;
  if (await save(decision)) await show(target());
  isBusy = $("task").inert = false;
}

function nextOpen() {
  const { states } = overview;
  const later = states.indexOf("open", position + 1);
  const open = later < 0 ? states.indexOf("open") : later;
  return open < 0 ? position : open;
}

async function show(target) {
  position = (target + overview.states.length) % overview.states.length;
  let media;
  try {
    task = await request(`tasks/${position}`, "json");
    media = await request(`tasks/${position}/${task.has_clip ? "clip" : "picture"}`, "blob");
    report("");
  } catch (error) {
    task = undefined;
    report(error.message);
  }
  $("position").textContent = `Task ${position + 1} of ${overview.states.length}`;
  $("scene").hidden = $("checklist").hidden = $("state").hidden = !task;
  if (!task) return;

  const [shown, other] = task.has_clip ? [$("clip"), $("picture")] : [$("picture"), $("clip")];
  URL.revokeObjectURL(shown.src);
  Object.assign(shown, { src: URL.createObjectURL(media), hidden: false });
  other.hidden = true;
  $("about").textContent = [task.id, task.level, task.synthetic && "drawn by an image model"].filter(Boolean).join(" · ");
  $("instruction").value = task.instruction;
  $("items").replaceChildren();
  rows = [];
  const isFlagged = (item) => Object.hasOwn(task.flags, item.qa_id);
  task.items.toSorted((a, b) => isFlagged(b) - isFlagged(a)).forEach(addRow);
  for (const id of ["task", "scene", "checklist"]) $(id).scrollTop = 0;
  current = 0;
  draw();
}

// The checklist

function addRow(item) {
  const element = $("item").content.firstElementChild.cloneNode(true);
  const [question, dimension, importance] = element.querySelectorAll("textarea, select");
  dimension.append(...overview.dimensions.map((name) => new Option(name)));
  importance.append(...overview.importances.map((name) => new Option(name)));
  const row = { item, element, question, dimension, importance };
  for (const key of ["question", "dimension", "importance"]) {
    row[key].value = item[key];
    row[key].oninput = () => {
      item[key] = row[key].value;
      edited();
    };
  }
  const index = rows.push(row) - 1;
  element.addEventListener("focusin", () => select(index));
  element.querySelector("button").onclick = () => toggleRemoved(row);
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

function toggleRemoved({ item }) {
  item.removed = !item.removed;
  draw();
  edited();
}

function cycle(choices) {
  choices.selectedIndex = (choices.selectedIndex + 1) % choices.length;
  choices.oninput();
}

function select(index) {
  current = Math.max(0, Math.min(rows.length - 1, index));
  draw();
  rows[current].element.scrollIntoView({ block: "nearest" });
}

function draw() {
  overview.states[position] = task.state;
  const count = (state) => overview.states.filter((each) => each === state).length;
  $("progress").textContent = `${count("approved")} approved, ${count("rejected")} rejected, ${count("open")} open`;
  $("state").textContent = $("state").className = task.state;
  $("notes").replaceChildren(...task.notes.map((textContent) => Object.assign(document.createElement("li"), { textContent })));
  rows.forEach(({ item, element }, index) => {
    element.ariaCurrent = index === current;
    element.classList.toggle("removed", Boolean(item.removed));
    element.querySelector("button").textContent = item.removed ? "Restore" : "Remove";
    element.querySelector("small").textContent = Object.hasOwn(task.flags, item.qa_id) ? task.flags[item.qa_id] : "";
  });
}

// Keys and buttons

const MOVES = {
  "[": () => leave(undefined, () => position - 1),
  "]": () => leave(undefined, () => position + 1),
};
const ACTIONS = {
  a: () => leave("approved", nextOpen),
  r: () => leave("rejected", nextOpen),
  e: () => $("instruction").focus(),
  n: addQuestion,
  d: () => cycle(rows[current].dimension),
  i: () => cycle(rows[current].importance),
  x: () => toggleRemoved(rows[current]),
  enter: () => rows[current].question.focus(),
  arrowup: () => select(current - 1),
  arrowdown: () => select(current + 1),
  " ": () => task.has_clip && ($("clip").paused ? $("clip").play() : $("clip").pause()),
};
const actionOf = (key) => (isBusy ? undefined : (MOVES[key] ?? (task && ACTIONS[key])));

document.onkeydown = (event) => {
  const key = event.key.toLowerCase();
  if (event.isComposing || event.metaKey || (event.ctrlKey && !event.altKey)) return;
  if (event.target.matches("textarea, select")) {
    if (key === "escape" || (key === "enter" && event.target.matches("textarea"))) {
      event.preventDefault();
      event.target.blur();
    }
    return;
  }
  const action = actionOf(key);
  const isForFocused = event.target.matches("button, video") && ["enter", " "].includes(key);
  if (!action || isForFocused) return;
  event.preventDefault();
  if (!event.repeat || key.startsWith("arrow")) action();
};

for (const [id, key] of Object.entries({ previous: "[", next: "]", approve: "a", reject: "r", add: "n" })) {
  $(id).onclick = () => {
    $(id).blur(); // or Enter would press it again
    actionOf(key)?.();
  };
}
$("instruction").oninput = edited;
window.onbeforeunload = (event) => {
  if (isUnsaved || $("saving").textContent === "Saving") event.preventDefault();
};

try {
  overview = await request("tasks", "json");
  await show(Math.max(0, overview.states.indexOf("open")));
  isBusy = false;
} catch (error) {
  report(error.message);
}
