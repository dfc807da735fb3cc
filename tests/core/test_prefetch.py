import threading
import time
from functools import partial

from boxscore.core.prefetch import Prefetcher


def test_slow_reads_move_to_a_thread_pool_and_keep_their_order():
    def read_slowly(index):
        time.sleep(0.005)
        return index, threading.current_thread() is threading.main_thread()

    reads = Prefetcher(is_slow=False)(partial(read_slowly, index) for index in range(50))
    assert [get_result() for get_result in reads] == [(index, index < 4) for index in range(50)]
