// The page's one state is a Point. Each view is a function that draws it.

function start() {
  const model = readModel(JSON.parse(byId("data").textContent));
  const widths = new Map(); // measured once, since measuring between two changes lays the page out again

  const page = {
    point: new Point(model, model.start),
    draw() {
      for (const draw of views) draw(page.point);
    },
    resize(name, size) {
      page.point = page.point.with(name, size, name);
      page.draw();
    },
    reset() {
      page.point = new Point(model, model.start);
      page.draw();
    },
    widthOf(element) {
      if (!widths.has(element)) widths.set(element, Math.max(element.clientWidth, 160));
      return widths.get(element);
    },
  };

  const makers = [slidersView, statusView, totalsView, breakdownView, nodesView, memoryView, scalingView];
  const views = makers.map((make) => make(model, page));
  page.draw();
  addEventListener("resize", () => {
    widths.clear();
    page.draw();
  });
}

start();
