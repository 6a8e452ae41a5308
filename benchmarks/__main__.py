"""Measure tensorlib beside other stores. `make bench-page` then publishes the figures."""

import compileall
import os
import re
import sys
from time import perf_counter

from .jobs import JOBS, measure
from .results import parser_for, save
from .tables import report_of
from .worker import ROOT, require_extension


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--peers", required=True, help="the Python that has Plasma and Vineyard")
    parser.add_argument("--rounds", type=int, help="in place of each job's own number")
    parser.add_argument("--only", default="", help=f"a pattern for these jobs: {'; '.join(JOBS)}")
    args = parser.parse_args()
    if not (chosen := [name for name in JOBS if re.search(args.only, name)]):
        parser.error(f"--only matches none of these jobs: {'; '.join(JOBS)}")
    require_extension()
    # As pip does on installing. Under PYTHONDONTWRITEBYTECODE each import would compile anew.
    for package in ("tensorlib", "service"):
        compileall.compile_dir(ROOT / package, quiet=1)
    failed = []
    for name in chosen:
        began = perf_counter()
        try:
            figures = measure(JOBS[name], os.path.abspath(args.peers), args.rounds)
        except ChildProcessError as error:
            failed.append(f"{name}: {error}")
        else:
            save(args.results, "stores", name, figures)
            print(f"measured {name} in {perf_counter() - began:.1f} s", file=sys.stderr)
    print(report_of(args.results))
    sys.exit("\n".join(failed) or None)


if __name__ == "__main__":
    main()
