from adapterctl.cli import main

main(prog_name="adapterctl")
