"""Draw docs/states.svg from the service's table of transitions. It needs Graphviz's `dot`."""

import subprocess
from pathlib import Path

from tensorlib_service.store.lifecycle import TRANSITIONS

IN_USE = ("stored", "spilled", "linked", "shelved", "queued", "shared", "channel")
UNUSED = ("pooled", "freed")

lines = [
    "graph [bgcolor=white, pad=0.2, nodesep=0.3, ranksep=0.35]",
    'node [shape=box, style="rounded,filled", color="#4a5568", fontname=Helvetica, fontsize=14]',
    'edge [color="#4a5568", arrowsize=0.7, fontname=Helvetica, fontsize=11]',
    "{rank=source; writing}",
    "{rank=same; stored; abandoned; queued; channel}",
    "{rank=same; spilled; retired; shared}",
    "{rank=sink; freed}",
]
for state, events in TRANSITIONS.items():
    fill = "#cfe0ff" if state in IN_USE else "#eeeeee" if state in UNUSED else "#ffe9b8"
    lines.append(f'{state} [fillcolor="{fill}"]')
    for event, after in events.items():
        faint = ', color="#a0a8b4", fontcolor="#667080"' if after in UNUSED else ""
        lines.append(f'{state} -> {after} [label=" {event} "{faint}]')
graph = "digraph states {\n" + "\n".join(lines) + "\n}"
output = Path(__file__).parents[1] / "states.svg"
subprocess.run(["dot", "-Tsvg", "-o", output], input=graph, text=True, check=True)
