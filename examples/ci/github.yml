# Copy this to .github/workflows/gate.yml.
name: Gate the adapter

on: pull_request

permissions:
  contents: read

jobs:
  gate:
    runs-on: ubuntu-latest
    env:
      ADAPTERCTL_HOME: ${{ github.workspace }}/.adapterctl-home
      HF_HOME: ${{ github.workspace }}/.huggingface
    steps:
      - uses: actions/checkout@v4
        with:
          lfs: true
      # The base and its scores. They are found by content, so an old cache is never a wrong one.
      - uses: actions/cache@v4
        with:
          path: |
            .adapterctl-home
            .huggingface/hub
          key: adapterctl-${{ github.run_id }}
          restore-keys: adapterctl-
      - id: gate
        uses: ./ # In your repository, name this one: OWNER/adapterctl@TAG.
        with:
          adapter: out/adapter
          suite: general
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: gate-${{ steps.gate.outputs.verdict }}
          path: gate-reports
