#!/usr/bin/env bash
# The study in docs/results.md and docs/robust.md. It resumes, and writes to the working directory.
# Usage: study.sh DIRECTORY_WITH_hockey_surveillance-fight_AND_bus-violence
set -euo pipefail
export PYTHONPATH=$(dirname "$0")/..
datasets=("$1/hockey" "$1/surveillance-fight" "$1/bus-violence")
ctxviolence extract "${datasets[@]}" --backbone i3d-rgb
ctxviolence extract "${datasets[@]}" --preset robust
ctxviolence audit "${datasets[@]}" --backup nano
ctxviolence classify --recipe i3d-rgb --repeats 20
ctxviolence classify --recipe robust --classifiers logreg --adapt --out results-robust
