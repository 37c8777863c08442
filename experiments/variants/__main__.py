"""`python -m experiments.variants` prints the stored rates, each goal's ratio, and why any rival has no result."""

from ..harness import store
from .findings import goals, rates
from .speed import EXPERIMENT

measured = store.load(EXPERIMENT)
shown_as = {"packed": "varlen"}
print(measured.caption, rates(measured.table).rename(index=shown_as).round().to_string(na_rep="-"), sep="\n")
print(goals(measured.table).replace({"feature": shown_as}).round(3).to_string(index=False))
for row in measured.table.query("outcome != 'ok'").itertuples():
    print(f"{shown_as.get(row.feature, row.feature)}, causal {row.causal}, {row.impl}: {row.outcome}")
