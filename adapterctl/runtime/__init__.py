"""Run models through transformers and PEFT, as a check that shares no arithmetic with the merge."""
