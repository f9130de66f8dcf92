from sdcpd.cli import main

main(prog_name="sdcpd")
