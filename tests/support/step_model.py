"""The batching rules, one step and one block at a time. The fast model is held to this."""

import math
from collections import Counter, OrderedDict, deque
from fractions import Fraction

from tests.support.traces import MS


class Job:
    def __init__(self, item, trace_block, block):
        self.id, self.session = item["request_id"], (item["play_id"], item["session_id"])
        self.prompt, self.output = item["input_length"], item["output_length"]
        self.keys = [
            (number, tuple(item["hash_ids"][: ((number + 1) * block - 1) // trace_block + 1]))
            for number in range(self.prompt // block)
        ]
        self.emitted = self.computed = self.preemptions = self.queued_ns = 0
        self.whole, self.has_partial = [], False
        self.result = {"first_token_perf_ns": None}

    @property
    def length(self):
        return self.prompt + self.emitted

    def key(self, number):
        return self.keys[number] if number < len(self.keys) else (number, self.id)


class Replica:
    def __init__(self, cluster):
        self.cluster, self.config, self.block = cluster, cluster.config, cluster.config["block_tokens"]
        self.free, self.references, self.lru, self.host = (
            self.config["kv_blocks"],
            Counter(),
            OrderedDict(),
            OrderedDict(),
        )
        self.running, self.waiting, self.emitting = [], deque(), []
        self.clock_ns, self.end_ns = None, None

    def on_device(self, key):
        return self.references[key] > 0 or key in self.lru

    def leading(self, job, most, present):
        return next((number for number in range(most) if not present(job.key(number))), most)

    def stored(self, job, most):
        return self.leading(job, most, lambda key: self.on_device(key) or key in self.host)

    def allocate(self, count):
        for _ in range(count):
            if self.free:
                self.free -= 1
                continue
            self.host[self.lru.popitem(last=False)[0]] = None
            if len(self.host) > self.config["host_blocks"]:
                self.host.popitem(last=False)

    def hold(self, job, key):
        self.lru.pop(key, None)
        self.host.pop(key, None)
        self.references[key] += 1
        self.cluster.seen.add(key)
        job.whole.append(key)

    def release(self, job):
        self.free += job.has_partial
        for key in reversed(job.whole):
            self.references[key] -= 1
            if not self.references[key]:
                self.lru[key] = None
        job.whole, job.has_partial, job.computed = [], False, 0
        self.running.remove(job)

    def blocks_needed(self, job, tokens):
        return math.ceil((job.computed + tokens) / self.block) - len(job.whole) - job.has_partial

    def compute(self, job, tokens):
        self.allocate(self.blocks_needed(job, tokens))
        prompt_tokens = max(0, min(tokens, job.prompt - job.computed))
        self.work["token_ms"] += tokens
        self.work["attention_ms"] += prompt_tokens * (job.computed + prompt_tokens)
        self.work["prefill_ms"] |= prompt_tokens > 0
        job.computed += tokens
        job.has_partial = job.computed % self.block > 0
        for number in range(len(job.whole), job.computed // self.block):
            self.free += self.on_device(job.key(number))
            self.hold(job, job.key(number))
        if job.computed == job.length:
            self.emitting.append(job)
            if not prompt_tokens:
                self.work["decode_ms"] = 1
                self.work["context_ms"] += job.length

    def start_step(self, now_ns):
        self.work, self.restored = Counter(base_ms=1), 0
        budget, preempted = self.config["max_batched_tokens"], False
        for job in list(self.running):
            tokens = min(job.length - job.computed, budget)
            while job in self.running and self.blocks_needed(job, tokens) > self.free + len(self.lru):
                victim, preempted = self.running[-1], True
                self.release(victim)
                victim.preemptions += 1
                victim.queued_at_ns = now_ns
                self.waiting.appendleft(victim)
            if job in self.running and tokens:
                self.compute(job, tokens)
                budget -= tokens
        while self.waiting and budget and not preempted and len(self.running) < self.config["max_sequences"]:
            if not self.admit(job := self.waiting[0], now_ns):
                break
            self.compute(job, tokens := min(job.length - job.computed, budget))
            budget -= tokens
        step_ms = sum(Fraction(str(self.config["step"].get(name, 0))) * amount for name, amount in self.work.items())
        restore_ns = Fraction(
            self.restored * self.block * self.config["kv_bytes_per_token"], self.config["host_gb_per_s"]
        )
        self.clock_ns = (self.clock_ns or now_ns) + step_ms * MS + restore_ns
        self.end_ns = math.ceil(self.clock_ns)

    def admit(self, job, now_ns):
        most = (job.length - 1) // self.block
        device, stored = self.leading(job, most, self.on_device), self.stored(job, most)
        held_by_others = sum(self.references[job.key(number)] > 0 for number in range(device))
        if math.ceil(job.length / self.block) - held_by_others > self.free + len(self.lru):
            return False
        if not job.preemptions:
            anywhere = max(replica.stored(job, most) for replica in self.cluster.replicas)
            seen = self.leading(job, most, self.cluster.seen.__contains__)
            parts = {
                "device_hit": device,
                "host_hit": stored - device,
                "other_replica": anywhere - stored,
                "evicted": seen - anywhere,
            }
            job.result |= {f"{name}_tokens": blocks * self.block for name, blocks in parts.items()}
            job.result |= {"usage_cached_tokens": stored * self.block, "unseen_tokens": job.prompt - seen * self.block}
        for number in range(stored):
            self.hold(job, job.key(number))
        self.allocate(stored - device)
        self.restored += stored - device
        job.computed = stored * self.block
        job.queued_ns += now_ns - job.queued_at_ns
        self.running.append(self.waiting.popleft())
        return True

    def end_step(self, now_ns):
        for job in self.emitting:
            if job.output and not job.emitted:
                job.result["first_token_perf_ns"] = now_ns
            job.emitted += 1
            if job.emitted >= job.output:
                self.release(job)
                job.result |= {"end_perf_ns": now_ns, "preemptions": job.preemptions, "queued_ns": job.queued_ns}
        self.emitting, self.end_ns = [], None
        if not (self.running or self.waiting):
            self.clock_ns = None


class Cluster:
    def __init__(self, config):
        self.config, self.seen, self.homes, self.dispatched = config, set(), {}, 0
        self.replicas = [Replica(self) for _ in range(config["replicas"])]

    def route(self, job):
        jobs = [[*replica.running, *replica.waiting] for replica in self.replicas]
        numbers = range(len(jobs))

        def prefix_cost(number):
            load = sum(other.prompt for other in jobs[number])
            cached = self.replicas[number].stored(job, len(job.keys)) * self.config["block_tokens"]
            return self.config["prefix_load_weight"] * load - cached, load

        self.dispatched += 1
        return {
            "round-robin": (self.dispatched - 1) % len(jobs),
            "least-loaded": min(numbers, key=lambda number: len(jobs[number])),
            "session": self.homes.setdefault(job.session, len(self.homes) % len(jobs)),
            "prefix": min(numbers, key=prefix_cost),
        }[self.config["router"]]


class Client:
    """Sends each row when it is due, so that arrivals depend on this model's own completions."""

    def __init__(self, rows, lanes, origin_ns):
        self.rows, self.results, self.due_ns = rows, {}, {}
        plays = {}
        for item in rows:
            plays.setdefault(item["play_id"], []).append(item)
        self.queue, self.running = deque(plays.values()), []
        for _ in range(min(lanes or len(plays), len(plays))):
            self.admit(origin_ns + (0 if lanes else self.queue[0][0]["not_before_ms"] * MS))

    def admit(self, at_ns):
        """In these traces a play's first row is its only root, and the others have no floor."""
        self.running.append(self.queue.popleft())
        self.due_ns[self.running[-1][0]["request_id"]] = at_ns

    def event_ns(self, request_id, trigger):
        return self.results.get(request_id, {}).get("start_perf_ns" if trigger == "dispatch" else "end_perf_ns")

    def next_row(self, now_ns):
        """The earliest deadline and its row, or None."""
        for play in list(self.running):
            if all(self.event_ns(item["request_id"], "completion") for item in play):
                self.running.remove(play)
                if self.queue:
                    self.admit(now_ns)
        waiting = []
        for position, item in enumerate(self.rows):
            events_ns = [self.event_ns(wait["request_id"], wait["trigger"]) for wait in item["dependencies"]]
            if events_ns and all(events_ns):
                delays_ns = (wait["delay_ms"] * MS for wait in item["dependencies"])
                self.due_ns[item["request_id"]] = max(map(sum, zip(events_ns, delays_ns, strict=True)))
            if item["request_id"] in self.due_ns and item["request_id"] not in self.results:
                waiting.append((self.due_ns[item["request_id"]], position, item))
        return min(waiting, default=None)


def run_steps(rows, lanes, origin_ns, trace_block, config):
    """Returns the fields that each record should have."""
    cluster, client, now_ns = Cluster(config), Client(rows, lanes, origin_ns), origin_ns
    while True:
        for replica in cluster.replicas:
            if replica.end_ns == now_ns:
                replica.end_step(now_ns)
        while (upcoming := client.next_row(now_ns)) and upcoming[0] == now_ns:
            job = Job(upcoming[2], trace_block, config["block_tokens"])
            job.queued_at_ns = job.result["start_perf_ns"] = now_ns
            job.result["replica"] = cluster.route(job)
            cluster.replicas[job.result["replica"]].waiting.append(job)
            client.results[job.id] = job.result
        for replica in cluster.replicas:
            if replica.end_ns is None and (replica.running or replica.waiting):
                replica.start_step(now_ns)
        times_ns = [replica.end_ns for replica in cluster.replicas if replica.end_ns] + list(upcoming or ())[:1]
        if not times_ns:
            return client.results
        now_ns = min(times_ns)
