"""``bigru-rt report``: how a training run went, from its TensorBoard logs."""

import argparse
import errno
import sys

HELP = "report on a training run from its TensorBoard logs"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory", nargs="?", default=".", metavar="DIR", help="folder to search for logs (default: .)"
    )
    parser.add_argument("-o", "--output", metavar="FOLDER", help="where to write the files (default: DIR)")
    parser.add_argument("--train-tag", metavar="TAG", help="tag of the training loss (default: by name)")
    parser.add_argument("--eval-tag", metavar="TAG", help="tag of the validation loss (default: by name)")
    parser.add_argument("--lr-tag", metavar="TAG", help="tag of the learning rate (default: by name)")


def run(args: argparse.Namespace) -> int:
    from bigru_rt.report import training_report

    report = training_report(
        args.directory, train_tag=args.train_tag, eval_tag=args.eval_tag, lr_tag=args.lr_tag
    )
    try:
        paths = report.save(args.output)
    except OSError as error:
        # Logs are often on someone else's storage, and the printed report is still of use.
        if args.output is not None or error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
        outcome = f"warning: cannot write {error.filename} ({error.strerror}); pass --output to get the files"
    else:
        outcome = "\n".join(f"Wrote {path}" for path in paths)
    finally:
        # Printed after saving, so that a closed pipe (| head) does not cost the files.
        encoding = sys.stdout.encoding or "utf-8"
        print(report.text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    print(f"\n{outcome}", file=sys.stderr)
    return 0
