name: adapterctl gate
description: Fail the job when an adapter regresses a suite, does nothing, or can't be shown safe.
branding:
  icon: check-circle
  color: green

inputs:
  adapter:
    description: A folder, a registry reference such as support:3, or hf://org/name.
    required: true
  suite:
    description: A suite's file, general, standard, or NAME@ALIAS for the suite of that alias.
    default: general
  base:
    description: The base's folder or Hub id. By default, the one that the adapter records.
    default: ""
  against:
    description: The current release, such as support@prod, to compare with too.
    default: ""
  trained-on:
    description: nf4, fp4, int8 or none. By default, what the trainer recorded.
    default: ""
  device:
    description: Such as cpu or cuda. By default, a GPU if there is one.
    default: auto
  trust-remote-code:
    description: Set it to true to run the model's own code, and a stored suite's lm-eval task files.
    default: "false"
  extras:
    description: The extras to install, with commas between them, such as lm-eval,postgres,s3.
    default: ""
  install:
    description: Set it to false when adapterctl is on the PATH already.
    default: "true"
  reports:
    description: The folder to write gate.json, gate.md and gate.xml in.
    default: gate-reports

outputs:
  verdict:
    description: pass, refuse or inconclusive; or error, when the gate could not run.
    value: ${{ steps.gate.outputs.verdict }}

runs:
  using: composite
  # Inputs reach the scripts as variables. Pasted into them, a branch's name could run as code.
  steps:
    - if: inputs.install == 'true'
      id: python
      uses: actions/setup-python@v5
      with:
        python-version: "3.12"
        update-environment: false
    - if: inputs.install == 'true'
      name: Install adapterctl
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
        EXTRAS: ${{ inputs.extras }}
      run: |
        "$PYTHON" -m venv "$RUNNER_TEMP/adapterctl"
        "$RUNNER_TEMP/adapterctl/bin/pip" install --quiet "$GITHUB_ACTION_PATH${EXTRAS:+[$EXTRAS]}"
    - id: gate
      name: Run the gate
      shell: bash
      env:
        ADAPTER: ${{ inputs.adapter }}
        SUITE: ${{ inputs.suite }}
        BASE: ${{ inputs.base }}
        AGAINST: ${{ inputs.against }}
        TRAINED_ON: ${{ inputs.trained-on }}
        DEVICE: ${{ inputs.device }}
        TRUST: ${{ inputs.trust-remote-code }}
        REPORTS: ${{ inputs.reports }}
      run: |
        PATH="$RUNNER_TEMP/adapterctl/bin:$PATH"
        mkdir -p -- "$REPORTS"
        code=0
        [ "$TRUST" = true ] || TRUST=
        adapterctl gate --suite="$SUITE" --device="$DEVICE" \
          ${BASE:+"--base=$BASE"} ${AGAINST:+"--against=$AGAINST"} \
          ${TRAINED_ON:+"--trained-on=$TRAINED_ON"} ${TRUST:+--trust-remote-code} \
          --markdown="$REPORTS/gate.md" --junit="$REPORTS/gate.xml" --json \
          -- "$ADAPTER" > "$REPORTS/gate.json" || code=$?
        if [ -s "$REPORTS/gate.md" ]; then
          cat -- "$REPORTS/gate.md" >> "$GITHUB_STEP_SUMMARY"
        fi
        case $code in
          0) verdict=pass ;;
          3) verdict=refuse ;;
          4) verdict=inconclusive ;;
          *) verdict=error ;;
        esac
        echo "verdict=$verdict" >> "$GITHUB_OUTPUT"
        exit $code
