// What a total rests on, besides the sizes of the inputs.

// The unknowns that, over their range, move the figure by more than a hundredth.
function madeUpIn(point, figure) {
  const place = point.variant.totals[figure.at];
  const at = (name, size) => evaluator(point.model.formulas, new Map(point.sizes).set(name, size))(place) ?? 0n;
  return point.unknowns.filter(({ name, about, high }) => {
    const spread = at(name, high ?? 2n * larger(point.sizes.get(name), USUAL_UNKNOWN)) - at(name, 0n);
    return about === null && 100n * larger(spread, -spread) > (point.value(place) ?? 0n);
  });
}

// The nodes with an open If that make up more than a hundredth of the figure, or at which the peak falls.
function costlierIn(point, figure) {
  const whole = point.total(figure).value ?? 0n;
  if (["parameters", "weight_bytes"].includes(figure.key)) return []; // those of both branches are stored
  return point.variant.costlier.filter((node) => {
    const own = point.value(point.placeAt(node, figure)) ?? 0n;
    return figure.key === "peak_memory" ? own >= whole : 100n * own > whole;
  });
}

function firstFew(texts) {
  return texts.length > FEW ? `${texts.slice(0, FEW).join(", ")} and ${texts.length - FEW} more` : texts.join(", ");
}

function caveats(point, figure) {
  const sizes = madeUpIn(point, figure).map(({ name, label }) => `${label} = ${exact(point.sizes.get(name))}`);
  const nodes = costlierIn(point, figure).map((node) => nodeTitle(point.model.nodes[node]));
  const texts = [
    sizes.length && `Assumes ${firstFew(sizes)}, which the data decides.`,
    nodes.length && `Counts the costlier branch of ${firstFew(nodes)}.`,
  ];
  return texts.filter(Boolean).map((text) => html("dd", { class: "caveat" }, ...breakable(text)));
}
