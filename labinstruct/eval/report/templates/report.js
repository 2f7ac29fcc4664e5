const form = document.getElementById("filters");
const articles = [...document.querySelectorAll("article")];

function filter() {
  const { level, dimension, cause, model, search } = Object.fromEntries(
    [...form.elements].map((control) => [control.id, control.value]),
  );
  const among = (wanted, list) => !wanted || list.split(" ").includes(wanted);
  const matches = ({ dataset: video }) =>
    (!model || video.model === model) && among(cause, video.causes) && among(dimension, video.missed);

  for (const article of articles) {
    const words = article.querySelector("header").textContent.toLowerCase();
    article.hidden = !(
      among(level, article.dataset.level) &&
      words.includes(search.trim().toLowerCase()) &&
      [...article.querySelectorAll("figure")].some(matches)
    );
    for (const row of article.querySelectorAll("[data-dimension]")) {
      row.hidden = !among(dimension, row.dataset.dimension);
    }
  }
  const shown = articles.filter((article) => !article.hidden).length;
  document.getElementById("count").textContent = `${shown} of ${articles.length} tasks`;
}

form.addEventListener("input", filter);
form.addEventListener("submit", (event) => event.preventDefault());
filter();
