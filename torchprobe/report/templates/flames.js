const graph = document.getElementById("flames");
const search = document.getElementById("flame-search");
const status = document.getElementById("flame-status");
const boxes = [...graph.children].map((element) => {
  const [depth, start, width] = element.dataset.box.split(" ").map(Number);
  return { element, depth, start, width };
});
const whole = { depth: 0, start: 0, width: 1 };
const slack = 1e-5;

function contains(outer, inner) {
  return inner.start >= outer.start - slack && inner.start + inner.width <= outer.start + outer.width + slack;
}

function zoom(focus) {
  for (const box of boxes) {
    const isCaller = box.depth < focus.depth && contains(box, focus);
    box.element.hidden = !(isCaller || (box.depth >= focus.depth && contains(focus, box)));
    box.element.style.left = isCaller ? "0" : `${(100 * (box.start - focus.start)) / focus.width}%`;
    box.element.style.width = isCaller ? "100%" : `${(100 * box.width) / focus.width}%`;
  }
}

function highlight() {
  const text = search.value.trim().toLowerCase();
  const found = new Set(boxes.filter((box) => text && box.element.title.toLowerCase().includes(text)));
  for (const box of boxes) box.element.classList.toggle("found", found.has(box));
  // A match beneath another match is part of that one's time.
  let covered = 0;
  let reached = 0;
  for (const box of [...found].sort((one, other) => one.start - other.start)) {
    covered += Math.max(box.start + box.width - Math.max(box.start, reached), 0);
    reached = Math.max(reached, box.start + box.width);
  }
  status.textContent = text ? `Matches take ${(100 * covered * graph.dataset.share).toFixed(1)}% of the time.` : "";
}

for (const box of boxes) box.element.addEventListener("click", () => zoom(box));
document.getElementById("flame-reset").addEventListener("click", () => zoom(whole));
search.addEventListener("input", highlight);
