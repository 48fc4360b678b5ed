from types import SimpleNamespace

from fedcl.comparing import executor


def test_on_an_imitated_windows_many_jobs_stay_within_what_it_can_wait_for(monkeypatch):
    def worker(threads):
        process = SimpleNamespace(sentinel=object(), is_alive=lambda: True)
        answers = {"send": lambda self, request: None, "answer": lambda self: None}
        return type("Worker", (), {"pipe": object(), "process": process, **answers})()

    def wait(objects):
        waited.append(len(objects))
        return objects

    waited, done = [], []
    monkeypatch.setattr(executor, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(executor, "usable_cpus", lambda: 64)
    monkeypatch.setattr(executor, "_Worker", worker)
    monkeypatch.setattr(executor, "_dismiss", lambda *_: None)
    monkeypatch.setattr(executor, "wait", wait)
    executor.run_locally(range(100), lambda request, error: done.append(request), jobs=64)
    assert sorted(done) == list(range(100))
    assert max(waited) == 62  # WaitForMultipleObjects takes 64, of which Python keeps one.
