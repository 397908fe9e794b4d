"""Started by the supervisor in place of `coordinator.proxy` when the settings have a `picker` section."""

from coordinator.ext_proc.process import PickerFrontEnd
from coordinator.proxy.__main__ import main

if __name__ == "__main__":
    main(PickerFrontEnd)
