// Adds search and zoom to each graph. Everything else on the page works without a script.
for (const toolbar of document.querySelectorAll(".tvm-npu .toolbar[hidden]")) {
  const ZOOM_STEP = 1.25, MAX_ZOOM = 2, MIN_ZOOM = 0.002;
  const section = toolbar.parentElement;
  const [input, status] = ["input", "output"].map((tag) => toolbar.querySelector(tag));
  const [scroller, canvas] = [".scroll", ".canvas"].map((name) => section.querySelector(name));
  const nodes = [...section.querySelectorAll(".node")];
  const marks = section.querySelectorAll(".overview label");
  let matches = [], current = 0, zoom = 1;

  const setZoom = (requested, x = scroller.clientWidth / 2, y = scroller.clientHeight / 2) => {
    const previous = zoom, { scrollLeft, scrollTop } = scroller;
    zoom = Math.min(MAX_ZOOM, Math.max(MIN_ZOOM, requested));
    canvas.style.setProperty("--zoom", zoom);
    scroller.scrollTo(((scrollLeft + x) * zoom) / previous - x, ((scrollTop + y) * zoom) / previous - y);
  };

  const showMatch = (index) => {
    status.value = input.value.trim() ? "no match" : "";
    if (!matches.length) return;
    current = (index + matches.length) % matches.length;
    status.value = `${current + 1} of ${matches.length}`;
    if (zoom < 0.5) setZoom(1);
    matches[current].querySelector("input").checked = true;
    const box = matches[current].getBoundingClientRect(), frame = scroller.getBoundingClientRect();
    scroller.scrollBy((box.left + box.right - frame.left - frame.right) / 2, (box.top + box.bottom - frame.top - frame.bottom) / 2);
    matches[current].scrollIntoView({ block: "nearest", inline: "nearest" }); // The frame may be below the window.
  };

  // Each word must occur in the name, the operator, the shape or the processor. "#12" is a layer's number.
  input.addEventListener("input", () => {
    const words = input.value.toLowerCase().replaceAll("\u00d7", "x").split(/\s+/).filter(Boolean);
    const isMatch = ({ dataset }) =>
      words.every((word) => (/^#\d+$/.test(word) ? word === `#${dataset.number}` : dataset.search.includes(word)));
    matches = words.length ? nodes.filter(isMatch) : [];
    const matchSet = new Set(matches);
    nodes.forEach((node, index) => [node, marks[index]].forEach((x) => x?.classList.toggle("match", matchSet.has(node))));
    showMatch(0);
  });
  input.addEventListener("keydown", (event) => {
    event.stopPropagation(); // A notebook would take the key for a shortcut.
    if (event.key === "Enter") showMatch(current + (event.shiftKey ? -1 : 1));
  });

  const actions = {
    in: () => setZoom(zoom * ZOOM_STEP),
    out: () => setZoom(zoom / ZOOM_STEP),
    reset: () => setZoom(1),
    fit: () => setZoom(Math.min(1, scroller.clientWidth / canvas.dataset.width, scroller.clientHeight / canvas.dataset.height)),
  };
  for (const button of toolbar.querySelectorAll("button")) button.addEventListener("click", actions[button.value]);
  scroller.addEventListener("wheel", (event) => {
    if (!event.ctrlKey) return; // A pinch on a trackpad sets it too.
    event.preventDefault();
    const frame = scroller.getBoundingClientRect();
    setZoom(zoom * ZOOM_STEP ** (-event.deltaY / 100), event.clientX - frame.left, event.clientY - frame.top);
  }, { passive: false });
  toolbar.hidden = false;
}
