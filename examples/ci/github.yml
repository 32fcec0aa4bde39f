# Copy this to .github/workflows/gate.yml, and fill in OWNER and TAG.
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
      - id: cache
        uses: actions/cache/restore@v4
        with:
          path: |
            .adapterctl-home
            .huggingface/hub
          key: adapterctl-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: adapterctl-
      - id: gate
        uses: OWNER/adapterctl@TAG # The repository that you install adapterctl from.
        with:
          adapter: out/adapter
          suite: general
      - if: always() # After a refusal too, when the next try is soonest.
        uses: actions/cache/save@v4
        with:
          path: |
            .adapterctl-home
            .huggingface/hub
          key: ${{ steps.cache.outputs.cache-primary-key }}
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: gate-${{ steps.gate.outputs.verdict }}
          path: gate-reports
