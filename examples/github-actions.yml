# Quantizes each model with each recipe every night, and publishes what passes its gates.
# Copy it to .github/workflows/ of a repository that holds recipes/ and their data/, and set:
#   the secret HF_TOKEN            a token that may write
#   the variable HF_ORG            where the repositories go
#   the variable MLAQUANT_PACKAGE  what pip installs: a wheel's address, or git+URL@COMMIT
# Values reach the shell only through the environment, so that no name is ever read as code.
name: Quantize

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: quantize

jobs:
  quantize:
    runs-on: ubuntu-latest # larger models need a runner with a GPU
    strategy:
      fail-fast: false
      matrix:
        model:
          - ibm-granite/granite-3.1-1b-a400m-instruct
          - ibm-granite/granite-3.1-1b-a400m-base
        recipe: [nvfp4, int4]
    env:
      MODEL: ${{ matrix.model }}
      RECIPE: ${{ matrix.recipe }}
      MLAQUANT_CACHE: state/cache
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false

      - uses: actions/setup-python@v7
        with:
          python-version: "3.12"

      - name: Install mlaquant
        env:
          PACKAGE: ${{ vars.MLAQUANT_PACKAGE }}
        run: python -m pip install -- "${PACKAGE:?Set the variable MLAQUANT_PACKAGE}"

      - name: Restore what the last run finished
        uses: actions/cache/restore@v5
        with:
          path: state
          key: mlaquant/${{ matrix.model }}/${{ matrix.recipe }}/${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: mlaquant/${{ matrix.model }}/${{ matrix.recipe }}/

      - name: Quantize, check, validate and publish
        timeout-minutes: 330 # leaves time to save the state
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
          HF_ORG: ${{ vars.HF_ORG }}
        run: |
          name=$(basename -- "${MODEL%@*}")-$RECIPE
          rm -f state/reports/report.html state/reports/gates.xml
          # With exec, the signal that ends the step reaches mlaquant.
          exec mlaquant quantize --recipe "recipes/$RECIPE.yaml" --overwrite \
            --report state/reports/report.html --junit state/reports/gates.xml --summary "$GITHUB_STEP_SUMMARY" \
            --push "${HF_ORG:?Set the variable HF_ORG}/$name" --push-overwrite \
            -- "$MODEL" "state/$name"

      - name: Save the state
        if: always()
        uses: actions/cache/save@v5
        with:
          path: state
          key: mlaquant/${{ matrix.model }}/${{ matrix.recipe }}/${{ github.run_id }}-${{ github.run_attempt }}

      # The page quotes the text, to all who can read this repository.
      - name: Keep the reports
        if: always()
        uses: actions/upload-artifact@v7
        with:
          name: reports-${{ strategy.job-index }}
          path: state/reports
