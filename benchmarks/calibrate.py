"""Refit the logistic regressions of models/calibration.json, and write them to OUTPUT.

    python benchmarks/calibrate.py ../shared OUTPUT [CLIP...]

CLIP is a name in ../shared/footage, without a suffix; the default is every labelled clip. The
identities come from people.json. The new coefficients are printed beside the bundled ones. The
matching thresholds are tuned to the bundled ones, so run accuracy.py and known_people.py before
replacing them.
"""

import argparse
import logging
from pathlib import Path

from blurguard import Settings
from blurguard.pipeline.models import load_model_bundle
from blurguard.runtime.model_store import load_calibration
from blurguard.training.calibration import collect_samples, fit_calibration, write_calibration


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("shared", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("clips", nargs="*")
    args = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("blurguard.training").setLevel(logging.INFO)
    footage_directory = args.shared / "footage"
    inputs = [footage_directory / f"{name}.labels.json" for name in args.clips]
    models = load_model_bundle(Settings(models=args.shared / "models"))
    people_file = Path(__file__).with_name("people.json")
    samples = collect_samples(inputs or [footage_directory], people_file, models)
    calibration = fit_calibration(samples)
    write_calibration(calibration, args.output)
    print("| Fit | Coefficient | Bundled | Refitted |\n|---|---|--:|--:|")
    for fit_name, bundled in vars(load_calibration()).items():
        refitted = getattr(calibration, fit_name)
        for name, value in bundled.items():
            print(f"| {fit_name} | {name} | {value:.2f} | {refitted[name]:.2f} |")


if __name__ == "__main__":
    main()
