import os

import pytest

from gptclf.data.unlabelled import open_sheet
from gptclf.errors import InputError
from gptclf.records.config import Reading, RunConfig

ROWS = "subject,body,team\nOne of two,The first body here,a\nTwo of two,The second body here,{}\n"
LIKELY = Reading(text_column=["body"], label_column="team")


def test_the_sheet_has_the_rows_of_data_by_the_inherited_columns(save, tmp_path):
    config = RunConfig(data=str(save(ROWS.format(""))))
    with open_sheet(tmp_path / "sheet.csv", config, LIKELY) as write:
        assert write(["The second body here"]) == 1
    written = (tmp_path / "sheet.csv").read_text()
    assert written == "subject,body,team\nTwo of two,The second body here,\n"


def test_data_that_is_all_labelled_gives_no_sheet(save, tmp_path):
    config = RunConfig(data=str(save(ROWS.format("b"))))
    with pytest.raises(InputError, match="has a label already"):
        open_sheet(tmp_path / "sheet.csv", config, LIKELY).__enter__()


def test_a_pipe_is_left_unread_for_the_run(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(InputError, match="copies rows from a file"):
        open_sheet(tmp_path / "sheet.csv", RunConfig(data=str(pipe)), Reading()).__enter__()
