from ck_bquant.cli import app

app(prog_name="ck-bquant")
