"""`python -m experiments.variants` prints the stored rates, each goal's ratio, and why any rival has no result."""

from ..harness import store
from .findings import goals, rates
from .speed import EXPERIMENT

measured = store.load(EXPERIMENT)
print(measured.caption, rates(measured.table).round().to_string(na_rep="-"), sep="\n")
print(goals(measured.table).round(3).to_string(index=False))
for row in measured.table.query("outcome != 'ok'").itertuples():
    print(f"{row.feature}, causal {row.causal}, {row.impl}: {row.outcome}")
