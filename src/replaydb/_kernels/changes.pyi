class Changes:
    drawn_window: tuple[int, bool] | None
    updated_window: tuple[int, bool] | None
