const form = document.getElementById("filters");
const controls = [...form.querySelectorAll("select, input")];
const articles = [...document.querySelectorAll("article")];
const values = () => Object.fromEntries(new FormData(form));
const defaults = values();
const chosen = (id) => document.getElementById(id).selectedOptions[0].text;
const among = (wanted, list) => !wanted || list.split(" ").includes(wanted);

function filter() {
  const { level, dimension, cause, model, search } = values();
  const matches = ({ dataset: video }) =>
    (!model || video.model === model) && among(cause, video.causes) && among(dimension, video.missed);

  for (const article of articles) {
    const words = article.querySelector("header").textContent.toLowerCase();
    article.hidden = !(
      among(level, article.dataset.level) &&
      words.includes(search.trim().toLowerCase()) &&
      (!(dimension || cause) || [...article.querySelectorAll("figure")].some(matches))
    );
    showQuestions(article, dimension);
  }
  const shown = articles.filter((article) => !article.hidden).length;
  document.getElementById("count").textContent = `${shown} of ${articles.length} tasks`;
  document.getElementById("criteria").textContent = describeFilter();
}

function showQuestions(article, dimension) {
  const rows = [...article.querySelectorAll("[data-dimension]")];
  for (const row of rows) row.hidden = !among(dimension, row.dataset.dimension);
  const hidden = rows.filter((row) => row.hidden).length;
  const notice = article.querySelector(".other-questions");
  notice.hidden = !hidden;
  notice.querySelector("span").textContent = `Questions on other dimensions are hidden: ${hidden} of ${rows.length}.`;
}

function describeFilter() {
  const { dimension, cause, model } = values();
  const conditions = [];
  if (dimension) conditions.push(`missed a question on ${chosen("dimension")}`);
  if (cause) conditions.push(`has the outcome “${chosen("cause")}”`);
  if (!conditions.length) return "";
  const whose = model ? `a video of ${model}` : model === "" ? "a video of any model" : "a video";
  return `These are the tasks where ${whose} ${conditions.join(" and ")}.`;
}

// The address holds the filter in its query and the task in its fragment, so it can be shared.
function saveFilter() {
  const changed = Object.entries(values()).filter(([name, value]) => value !== defaults[name]);
  const address = new URL(location);
  Object.assign(address, { search: new URLSearchParams(changed), hash: "" });
  history.replaceState(null, "", address);
}

function restoreFilter() {
  const saved = new URLSearchParams(location.search);
  for (const control of controls) {
    control.value = saved.get(control.name) ?? defaults[control.name];
    if (control.selectedIndex === -1) control.value = defaults[control.name];
  }
  filter();
  // A link to a task shows that task, even if the filter leaves it out.
  const target = document.getElementById(decodeURIComponent(location.hash.slice(1)));
  if (target) target.hidden = false;
  target?.scrollIntoView();
}

form.addEventListener("input", () => {
  const tasks = document.getElementById("tasks");
  const isScrolledIn = tasks.getBoundingClientRect().top < 0;
  filter();
  if (isScrolledIn) tasks.scrollIntoView();
  saveFilter();
});
form.addEventListener("submit", (event) => event.preventDefault());
for (const article of articles) {
  article.querySelector("button").addEventListener("click", () => showQuestions(article, ""));
}
// Whatever else sticks to the top of the window must stay below the filters.
function measureFilters() {
  const isSticky = getComputedStyle(form).position === "sticky";
  document.documentElement.style.setProperty("--bar", `${isSticky ? form.offsetHeight : 0}px`);
}
addEventListener("resize", measureFilters);
addEventListener("popstate", restoreFilter);
measureFilters();
restoreFilter();
