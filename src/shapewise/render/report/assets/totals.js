// The totals: rounded, exact and as formulas.

const TOTALS_ORDER = ["flops", "macs", "traffic", "peak_memory", "weight_bytes", "parameters"];

function totalsView(model) {
  const figures = TOTALS_ORDER.map((key) => model.figure[key]);

  function tile(point, figure) {
    const reading = point.total(figure);
    return html(
      "div",
      { id: `total-${figure.key}` },
      html("dt", {}, figure.title),
      html("dd", { class: "large" }, roundedReading(reading, figure)),
      html("dd", { class: "quiet exact" }, exactReading(reading, figure)),
    );
  }

  function formula(point, figure) {
    const text = point.formula(point.variant.totals[figure.at]);
    return [html("dt", {}, figure.title), html("dd", {}, html("code", {}, ...breakable(text)))];
  }

  return (point) => {
    byId("totals").replaceChildren(...figures.map((figure) => tile(point, figure)));
    byId("formulas").replaceChildren(...figures.flatMap((figure) => formula(point, figure)));
    byId("provisional").hidden = !point.variant.provisional;
  };
}
