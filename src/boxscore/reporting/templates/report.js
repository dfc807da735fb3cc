const modelFilter = document.getElementById("model");
const classFilter = document.getElementById("class");
const viewer = document.getElementById("viewer");
let enlargedFigure = null;

function applyFilters() {
  const [model, label] = [modelFilter.value, classFilter.value];
  for (const part of document.querySelectorAll("section[data-model]")) part.hidden = part.dataset.model !== model;
  for (const part of document.querySelectorAll("[data-class]")) part.hidden = part.dataset.class !== label;
  for (const notice of document.querySelectorAll(".unfiltered")) notice.hidden = !label;
  for (const box of document.querySelectorAll("[data-label]")) {
    box.classList.toggle("dimmed", label !== "" && box.dataset.label !== label);
  }
  for (const gallery of document.querySelectorAll(".gallery")) {
    let visibleCount = 0;
    for (const card of gallery.querySelectorAll(".card")) {
      const matchesModel = (card.dataset.model ?? model) === model;
      const matchesClass = !label || card.dataset.classes.split(" ").includes(label);
      card.hidden = !(matchesModel && matchesClass && visibleCount < {{ VISIBLE_CARDS }});
      visibleCount += !card.hidden;
    }
    gallery.querySelector(".none").hidden = visibleCount > 0;
  }
}

/** Position each label outside its box, unless it would leave the image. */
function positionLabels() {
  for (const box of document.querySelectorAll(".frame i")) {
    const margin = parseFloat(box.matches(".prediction") ? box.style.top : box.style.bottom);
    box.classList.toggle("outside", margin > 7);
    box.classList.toggle("flipped", parseFloat(box.style.left) > 75);
  }
}

function enlargeFigure(figure) {
  enlargedFigure = figure;
  viewer.querySelector("figure").replaceChildren(...figure.cloneNode(true).children);
  if (!viewer.open) viewer.showModal();
}

function enlargeNeighbour(offset) {
  const figures = [...enlargedFigure.parentElement.querySelectorAll("figure:not([hidden])")];
  enlargeFigure(figures.at((figures.indexOf(enlargedFigure) + offset) % figures.length));
}

/** Zoom in or out, and centre the clicked point. */
function toggleZoom(picture, event) {
  const frame = picture.firstElementChild;
  const bounds = frame.getBoundingClientRect();
  const [x, y] = [(event.clientX - bounds.left) / bounds.width, (event.clientY - bounds.top) / bounds.height];
  picture.classList.toggle("zoomed");
  picture.scrollTo(x * frame.offsetWidth - picture.clientWidth / 2, y * frame.offsetHeight - picture.clientHeight / 2);
}

document.querySelector(".filters")?.addEventListener("change", applyFilters);
document.addEventListener("click", event => {
  const picture = event.target.closest(".picture");
  if (picture && viewer.contains(picture)) toggleZoom(picture, event);
  else if (picture) enlargeFigure(picture.parentElement);
  else if (event.target.matches("#viewer button[value]")) enlargeNeighbour(Number(event.target.value));
});
document.addEventListener("keydown", event => {
  const offset = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (viewer.open && offset) enlargeNeighbour(offset);
  else if (["Enter", " "].includes(event.key) && event.target.matches("main .picture")) {
    event.preventDefault();
    enlargeFigure(event.target.parentElement);
  }
});
positionLabels();
