# Copy this job into .gitlab-ci.yml, and fill in HOST, OWNER and TAG.
gate:
  image: python:3.12
  variables:
    ADAPTER: out/adapter
    ADAPTERCTL_SOURCE: git+https://HOST/OWNER/adapterctl.git@TAG
    ADAPTERCTL_EXTRAS: "" # Such as lm-eval,postgres,s3.
    ADAPTERCTL_HOME: $CI_PROJECT_DIR/.adapterctl-home
    HF_HOME: $CI_PROJECT_DIR/.huggingface
  # The base and its scores. They are found by content, so an old cache is never a wrong one.
  cache:
    key: adapterctl
    when: always
    paths: [.adapterctl-home, .huggingface/hub]
  script:
    - pip install --quiet "adapterctl[$ADAPTERCTL_EXTRAS] @ $ADAPTERCTL_SOURCE"
    - adapterctl gate "$ADAPTER" --markdown gate.md --junit gate.xml
  artifacts:
    when: always
    expose_as: Gate report
    paths: [gate.md]
    reports:
      junit: gate.xml
