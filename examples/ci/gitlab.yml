# Copy this job into .gitlab-ci.yml.
gate:
  image: python:3.12
  variables:
    ADAPTER: out/adapter
    ADAPTERCTL_SOURCE: . # Where pip finds adapterctl: a checkout, or a git+https:// address.
    ADAPTERCTL_HOME: $CI_PROJECT_DIR/.adapterctl-home
    HF_HOME: $CI_PROJECT_DIR/.huggingface
  # The base and its scores. They are found by content, so an old cache is never a wrong one.
  cache:
    key: adapterctl
    when: always
    paths: [.adapterctl-home, .huggingface/hub]
  script:
    - pip install --quiet "$ADAPTERCTL_SOURCE"
    - adapterctl gate "$ADAPTER" --markdown gate.md --junit gate.xml
  artifacts:
    when: always
    expose_as: Gate report
    paths: [gate.md]
    reports:
      junit: gate.xml
