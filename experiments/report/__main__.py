"""`python -m experiments.report [--gpu folder]` prints the five key results."""

import argparse

from .key_results import key_results


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.report", description=__doc__)
    parser.add_argument("--gpu", help="a folder of experiments/results; by default this card's, else the H100's")
    try:
        results = key_results(parser.parse_args().gpu)
    except FileNotFoundError as error:
        parser.error(str(error))
    for result, paper, ours, card, verdict in results.to_numpy():
        where = "" if card == "-" else f" on {card}"
        print(f"{result}: {verdict}\n    paper  {paper}\n    ours   {ours}{where}")
    print("docs/results.md has every claim, with the reason for each verdict.")


if __name__ == "__main__":
    main()
