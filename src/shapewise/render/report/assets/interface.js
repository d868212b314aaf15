// The inputs and outputs, with their shapes and bytes at these sizes.

function shapeLines(point, shape) {
  const line = (text, kind) => html("code", { class: kind, title: text }, ...breakable(text));
  const numbers = point.shapeText(shape);
  return numbers === shape.text ? [line(numbers, null)] : [line(numbers, null), line(shape.text, "quiet")];
}

function interfaceView(model) {
  const bytes = { bytes: true };

  function row(point, [label, shape, nbytes]) {
    const reading = point.read(nbytes);
    return html(
      "tr",
      {},
      html("th", { scope: "row" }, ...breakable(label)),
      html("td", { class: "shapes" }, ...shapeLines(point, model.shapes[shape])),
      html("td", { class: "number", title: exactReading(reading, bytes) }, roundedReading(reading, bytes)),
    );
  }

  return (point) => {
    for (const [at, id] of ["inputs", "outputs"].entries()) {
      const lines = point.variant.interface[at];
      byId(id).tBodies[0].replaceChildren(...lines.map((line) => row(point, line)));
      const shapes = lines.map(([, shape]) => model.shapes[shape]);
      showLegend(byId(`${id}-legend`), shapes);
    }
  };
}
