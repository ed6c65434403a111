from feint.cli import main

main(prog_name="feint")
