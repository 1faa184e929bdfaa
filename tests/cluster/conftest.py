from tests.training.conftest import in_empty_folder, other_stripes, start_file, stripes

__all__ = ["in_empty_folder", "other_stripes", "start_file", "stripes"]
