from support.cli import run_json, saved


        y = Loop(turns, "", x) <body = b (int64 i, bool c, float[] v) => (bool d, float[] w) {
            d = Identity(c) s = Sigmoid(v) w = local.F(s) }> }
        <domain: "local", opset_import: ["": 21]> F (a) => (b) { b = Relu(a) }"""
    rows = run_json("cost", saved(tmp_path, text))["rows"]
    assert {row["name"]: row["flops"] for row in rows if row["flops"]} == {"Sigmoid": "120*N", "Relu": "40*N"}
