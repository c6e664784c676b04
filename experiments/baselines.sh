#!/usr/bin/env bash
# The I3D rows in docs/finetuning.md. It resumes, and writes to the working directory.
# Usage: baselines.sh DIRECTORY_WITH_surveillance-fight_AND_bus-violence
set -euo pipefail
for input in rgb frame-diff; do
    ctxviolence finetune --model i3d-rgb --freeze 4 --input $input \
        --train "$1/surveillance-fight" --test "$1/bus-violence"
done
