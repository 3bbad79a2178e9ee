"""`make bench`: runs each benchmark in a process of its own, and prints its table."""

import argparse
import re

from benchmarks.report import ROOT, in_a_new_process, table_of

PAGE = ROOT / "docs/benchmarks.md"
NAMES = ("compare", "scale", "wire", "postgres", "host", "console", "waiting", "contracts", "audit", "tracing", "wide")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"only these, of: {', '.join(NAMES)}")
    parser.add_argument("--write", action="store_true", help="put the tables and the chart in docs/benchmarks.md")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"there is no benchmark {min(unknown)}")
    for name in arguments.names or NAMES:
        table = in_a_new_process(table_of, name, arguments.write)
        print(f"## {name}\n\n{table}\n", flush=True)
        if arguments.write:
            before, after = re.split(rf"(?s)(?<=<!-- {name} -->).*?(?=<!-- end -->)", PAGE.read_text(), maxsplit=1)
            PAGE.write_text(f"{before}\n{table}\n{after}")


if __name__ == "__main__":
    main()
