"""The batching rules, one step and one block at a time. The fast model is held to this."""

import math
import random
from collections import Counter, OrderedDict, deque
from fractions import Fraction
from functools import cache
from itertools import pairwise

from tests.support.traces import MS


class Job:
    def __init__(self, item, successor, trace_block, block):
        self.id, self.session = item["request_id"], (item["play_id"], item["session_id"])
        self.prompt, self.output = item["input_length"], item["output_length"]
        hash_ids, reply_tokens = (
            (successor["hash_ids"], successor["reply_tokens"]) if successor else (item["hash_ids"], 0)
        )
        self.keys = [
            (number, tuple(hash_ids[: ((number + 1) * block - 1) // trace_block + 1]))
            for number in range((self.prompt + reply_tokens) // block)
        ]
        self.priorities = item.get("strict_priority", 0), item.get("priority", 0)
        self.emitted = self.computed = self.preemptions = self.queued_ns = self.reserved = 0
        self.whole, self.decoding = [], False
        self.source = None  # In a decode pool: the prefill replica and the job there, until its KV has been used.
        self.result = {"first_token_perf_ns": None}
        self.token_times_ns = []

    @property
    def length(self):
        return self.prompt + self.emitted

    @property
    def finishing(self):
        """Its last step has been planned."""
        return self.emitted >= max(1, self.output)

    def key(self, number):
        return self.keys[number] if number < len(self.keys) else (number, self.id)


class Replica:
    def __init__(self, cluster):
        self.decode_steps = self.transfers_free_ns = 0
        self.cluster, self.config, self.block = cluster, cluster.config, cluster.config["block_tokens"]
        self.free, self.references = self.config["kv_blocks"], Counter()
        self.lru, self.only_on_host = OrderedDict(), OrderedDict()
        self.arriving, self.waiting, self.restoring, self.running = [], deque(), deque(), []
        self.steps = deque()  # Planned and not over: when each ends, and who emits in it.
        self.clock_ns, self.link_free_ns = None, 0

    def jobs(self):
        return [*self.running, *self.waiting, *(job for _, job in (*self.arriving, *self.restoring))]

    def on_device(self, key):
        return self.references[key] > 0 or key in self.lru

    def leading(self, job, most, present):
        return next((number for number in range(most) if not present(job.key(number))), most)

    def stored(self, job, most):
        return self.leading(job, most, lambda key: self.on_device(key) or key in self.only_on_host)

    def allocate(self, count):
        for _ in range(count):
            if self.free:
                self.free -= 1
                continue
            self.only_on_host[self.lru.popitem(last=False)[0]] = None
            if len(self.only_on_host) > self.config["host_blocks"] - self.config["kv_blocks"]:
                self.only_on_host.popitem(last=False)

    def hold(self, job, key):
        self.lru.pop(key, None)
        self.only_on_host.pop(key, None)
        self.references[key] += 1
        self.cluster.seen.add(key)
        job.whole.append(key)

    def publish(self, job):
        for number in range(len(job.whole), job.computed // self.block):
            self.free += self.on_device(job.key(number))
            self.hold(job, job.key(number))

    def release(self, job):
        self.publish(job)  # The blocks of a reply can be hit only from now on.
        self.free += job.computed % self.block > 0
        for key in reversed(job.whole):
            self.references[key] -= 1
            if not self.references[key]:
                self.lru[key] = None
        job.whole, job.computed, job.decoding = [], 0, False

    def blocks_needed(self, job, tokens):
        return math.ceil((job.computed + tokens) / self.block) - math.ceil(job.computed / self.block)

    def compute(self, job, tokens):
        self.allocate(self.blocks_needed(job, tokens))
        prompt_tokens = max(0, min(tokens, job.prompt - job.computed))
        self.work["token_ms"] += tokens
        self.work["prompt_tokens"] += prompt_tokens
        self.work["tokens_before"] += sum(range(job.computed + 1, job.computed + prompt_tokens + 1))
        self.work["attention_ms"] += prompt_tokens * (job.computed + prompt_tokens)
        self.work["prefill_ms"] |= prompt_tokens > 0
        job.computed += tokens
        if not job.decoding:
            self.publish(job)
        if job.computed == job.length:
            self.emitting.append((job, 1))
            if not prompt_tokens:
                self.count_as_decoding(job.length)

    def count_as_decoding(self, length):
        self.work["decode_ms"] = 1
        self.work["sequence_ms"] += 1
        self.work["context_ms"] += length

    def decode(self, now_ns):
        """Each decoding job has its draft checked, and gains the whole tokens that the mean rate has come to."""
        drafts, steps = self.config["speculation"]["draft_tokens"], self.decode_steps
        rate = 1 + drafts * exact(self.config["speculation"]["acceptance_rate"]) if drafts else 1
        gain = math.floor((steps + 1) * rate) - math.floor(steps * rate)
        for job in [job for job in self.running if job.decoding and not job.finishing]:
            if self.make_room(job, gain, now_ns):
                self.allocate(self.blocks_needed(job, gain))
                self.work["token_ms"] += 1 + drafts
                self.work["draft_ms"] = drafts
                self.count_as_decoding(job.length + steps * rate % 1)
                job.computed += gain
                self.emitting.append((job, gain))
                self.decode_steps = steps + 1

    def make_room(self, job, tokens, now_ns):
        """Returns whether the job itself is still running."""
        while job in self.running and self.blocks_needed(job, tokens) > self.free + len(self.lru):
            self.preempt(now_ns)
        return job in self.running

    def preempt(self, now_ns):
        victim, self.preempted = [job for job in self.running if job.computed][-1], True
        is_running = any(job is victim for _, emitting in self.steps for job, _, _ in emitting)
        if is_running and not victim.finishing and victim.computed % self.block == 0:
            victim.computed -= len(victim.whole) < victim.computed // self.block  # Filled too late to be cached.
        self.release(victim)
        if not victim.finishing:
            self.running.remove(victim)
            victim.preemptions += 1
            victim.queued_at_ns = now_ns
            self.waiting.appendleft(victim)

    def advance(self, jobs, budget, now_ns):
        for job in jobs:
            tokens = min(job.length - job.computed, budget)
            if self.make_room(job, tokens, now_ns) and tokens:
                self.compute(job, tokens)
                budget -= tokens
        return budget

    def start(self, job, budget, now_ns):
        job.queued_ns += now_ns - job.queued_at_ns
        self.running.append(job)
        if not job.source:
            return self.advance([job], budget, now_ns)
        # Its KV has come. Only its last token is computed again, as a decode.
        self.allocate(self.blocks_needed(job, job.prompt - job.computed))
        job.computed, job.source = job.prompt, None
        self.publish(job)
        self.work["token_ms"] += 1
        self.count_as_decoding(job.prompt)
        self.emitting.append((job, 1))
        return budget - 1

    def fetch(self, job, now_ns):
        """Returns when the job's reserved blocks are full. Each end's link carries one transfer at a time."""
        (source, held), link = job.source, self.config["transfer"]
        tokens = job.reserved * self.block
        took_ns = math.ceil(Fraction(tokens * self.config["kv_bytes_per_token"], link["gb_per_s"]))
        for end in (source, self):
            end.transfers_free_ns = max(now_ns, end.transfers_free_ns) + took_ns
        done_ns = max(source.transfers_free_ns, self.transfers_free_ns) + link["latency_ms"] * MS
        source.cluster.sending.append((done_ns, source, held))
        job.result |= {"transfer_ns": done_ns - now_ns, "transferred_tokens": tokens}
        job.queued_ns -= done_ns - now_ns
        return done_ns

    def rank(self, job):
        return {
            "first-come": 0,
            "priority": [-priority for priority in job.priorities],
            "shortest-first": job.prompt,
        }[self.config["queue"]]

    def prefill(self, budget, now_ns):
        self.waiting = deque(sorted(self.waiting, key=self.rank))
        budget = self.advance([job for job in self.running if not (job.decoding or job.finishing)], budget, now_ns)
        while self.restoring and self.restoring[0][0] <= now_ns and budget and not self.preempted:
            self.free += (job := self.restoring.popleft()[1]).reserved
            budget = self.start(job, budget, now_ns)
        while self.waiting and budget and not self.preempted:
            if len(self.running) + len(self.restoring) >= self.config["max_sequences"] or not self.fits(
                self.waiting[0]
            ):
                break
            if (restored := self.take_hits(job := self.waiting.popleft())) or job.source:
                job.reserved = math.ceil(job.length / self.block) - len(job.whole)
                self.allocate(restored + job.reserved)
                took_ns = Fraction(
                    restored * self.block * self.config["kv_bytes_per_token"], self.config["host_gb_per_s"]
                )
                self.link_free_ns = max(now_ns, self.link_free_ns) + math.ceil(took_ns)
                ready_ns = max(self.link_free_ns if restored else 0, self.fetch(job, now_ns) if job.source else 0)
                self.restoring = deque(sorted([*self.restoring, (ready_ns, job)], key=lambda pair: pair[0]))
            else:
                budget = self.start(job, budget, now_ns)

    def fits(self, job):
        device = self.leading(job, (job.length - 1) // self.block, self.on_device)
        held_by_others = sum(self.references[job.key(number)] > 0 for number in range(device))
        return math.ceil(job.length / self.block) - held_by_others <= self.free + len(self.lru)

    def take_hits(self, job):
        """Returns how many of them are only on the host."""
        most = (job.length - 1) // self.block
        device, stored = self.leading(job, most, self.on_device), self.stored(job, most)
        if not job.preemptions and not job.source:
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
        job.computed = stored * self.block
        return stored - device

    def plan_step(self, now_ns):
        """Returns whether there was anything to compute."""
        self.work, self.emitting, self.preempted = Counter(base_ms=1), [], False
        budget = self.config["max_batched_tokens"]
        if self.config["scheduler"] == "decode-first" or self.cluster.role == "decode":
            self.decode(now_ns)
            self.prefill(max(0, budget - self.work["token_ms"]), now_ns)
        else:
            self.prefill(budget, now_ns)
            if not self.work["token_ms"]:
                self.decode(now_ns)
        if not self.work["token_ms"]:
            return False
        step = self.config["step"] | self.config["speculation"]
        if self.work["prompt_tokens"] < step.get("short_prompt_tokens", 0):
            self.work["context_ms"] += self.work["tokens_before"]
            self.work["attention_ms"] = 0
        step_ms = sum(exact(step.get(name, 0)) * amount for name, amount in self.work.items() if amount)
        step_ms += curve_ms(step, self.work["token_ms"])
        step_ms = max(step_ms, step.get("prefill_floor_ms", 0) * self.work["prefill_ms"])
        self.clock_ns = (self.clock_ns or now_ns) + step_ms * MS
        for job, gain in self.emitting:
            job.emitted += gain
            job.decoding = True
        self.steps.append((math.ceil(self.clock_ns), [(job, gain, job.finishing) for job, gain in self.emitting]))
        return True

    def plan(self, now_ns):
        """With async scheduling two steps are planned at any time, and plans are made only as a step starts."""
        if self.steps and self.step_started_ns != now_ns:
            return
        self.step_started_ns = now_ns
        self.arriving.sort(key=lambda pair: pair[0])
        while self.arriving and self.arriving[0][0] <= now_ns:
            self.waiting.append(self.arriving.pop(0)[1])
        while len(self.steps) < 1 + self.config["async_scheduling"]:
            if not self.plan_step(now_ns):
                if self.steps:
                    return
                self.clock_ns = None
                if not self.preempted:
                    return

    def end_step(self, now_ns):
        for job, gain, is_last in self.steps.popleft()[1]:
            job.token_times_ns += [now_ns] * min(gain, job.output - len(job.token_times_ns))
            job.result["first_token_perf_ns"] = next(iter(job.token_times_ns), None)
            if is_last and self.cluster.role == "prefill":
                self.running.remove(job)
                job.whole_job.source, job.whole_job.queued_ns = (self, job), job.queued_ns
                job.result["replica"] = self.cluster.decode_pool.submit(job.whole_job, now_ns)
            elif is_last:
                self.release(job)
                self.running.remove(job)
                job.result |= {"end_perf_ns": now_ns, "preemptions": job.preemptions, "queued_ns": job.queued_ns}
        self.step_started_ns = now_ns
        has_work = self.running or self.waiting or self.restoring or any(at_ns < now_ns for at_ns, _ in self.arriving)
        if not self.steps and (self.config["async_scheduling"] or not has_work):
            self.clock_ns = None

    def next_event_ns(self):
        if self.steps:
            return self.steps[0][0]
        ready_ns = [self.restoring[0][0]] if self.restoring else []
        return min(ready_ns + [at_ns for at_ns, _ in self.arriving], default=None)


@cache
def exact(number):
    return number if isinstance(number, int) else Fraction(str(number))


def curve_ms(step, tokens):
    if not step.get("token_curve"):
        return 0
    points = [(0, 0), *step["token_curve"]]
    lines = [line for line in pairwise(points) if line[0][0] < tokens]
    (low, low_ms), (high, high_ms) = lines[-1]
    return Fraction(low_ms) + Fraction(high_ms - low_ms) * (tokens - low) / (high - low)


class Cluster:
    def __init__(self, config, role="both", decode_pool=None):
        self.config, self.role, self.decode_pool = config, role, decode_pool
        self.seen, self.homes, self.dispatched, self.first_sent = set(), {}, 0, {}
        self.sending, self.chance = [], random.Random(0)
        self.replicas = [Replica(self) for _ in range(config["replicas"])]

    def submit(self, job, now_ns):
        number = ROUTERS[self.config["router"]](self, job, [replica.jobs() for replica in self.replicas])
        front_ms = self.config["frontend_ms"] + self.config["frontend_token_ms"] * job.prompt
        job.queued_at_ns = now_ns + round(front_ms * MS)
        self.replicas[number].arriving.append((job.queued_at_ns, job))
        self.dispatched += 1
        return number

    def prompt_keys(self, job):
        return job.keys[: job.prompt // self.config["block_tokens"]]

    def round_robin(self, job, jobs):
        return self.dispatched % len(jobs)

    def least_loaded(self, job, jobs):
        return min(range(len(jobs)), key=lambda number: len(jobs[number]))

    def session(self, job, jobs):
        return self.homes.setdefault(job.session, len(self.homes) % len(jobs))

    def prefix(self, job, jobs):
        def cost(number):
            load = sum(other.prompt for other in jobs[number])
            cached = self.replicas[number].stored(job, len(self.prompt_keys(job))) * self.config["block_tokens"]
            return self.config["prefix_load_weight"] * load - cached, load

        return min(range(len(jobs)), key=cost)

    def dynamo_kv(self, job, jobs):
        block, costs, new_tokens = self.config["block_tokens"], [], []
        for replica, others in zip(self.replicas, jobs, strict=True):
            most = len(self.prompt_keys(job))
            device, stored = replica.leading(job, most, replica.on_device), replica.stored(job, most)
            new_tokens.append(job.prompt - (device + 0.75 * (stored - device)) * block)
            prefill = new_tokens[-1] + sum(other.new_tokens for other in others if not other.token_times_ns)
            prefill *= self.config["dynamo"]["prefill_load_scale"]
            active = len({key for other in (job, *others) for key in self.prompt_keys(other)}) * block
            unshared = sum(other.prompt for other in others)
            costs.append({"both": prefill + active, "prefill": prefill, "decode": unshared}[self.role])
        number = self.chance.choice([number for number, cost in enumerate(costs) if cost == min(costs)])
        job.new_tokens = new_tokens[number]
        return number

    def sglang_cache_aware(self, job, jobs):
        limits, loads = self.config["sglang"], list(map(len, jobs))
        is_uneven = max(loads) - min(loads) > limits["balance_abs_threshold"]
        is_uneven &= max(loads) > min(loads) * limits["balance_rel_threshold"]
        matched = [key for key in self.prompt_keys(job) if key in self.first_sent]
        is_match = len(matched) * self.config["block_tokens"] > limits["cache_threshold"] * job.prompt
        number = self.first_sent[matched[-1]] if is_match and not is_uneven else self.least_loaded(job, jobs)
        for key in self.prompt_keys(job):
            self.first_sent.setdefault(key, number)
        return number

    def end_transfers(self, now_ns):
        """A prefill replica holds a prompt's blocks until they have been sent."""
        for done_ns, replica, job in self.sending:
            if done_ns == now_ns:
                replica.release(job)
        self.sending = [transfer for transfer in self.sending if transfer[0] > now_ns]


ROUTERS = {
    "round-robin": Cluster.round_robin,
    "least-loaded": Cluster.least_loaded,
    "session": Cluster.session,
    "prefix": Cluster.prefix,
    "dynamo-kv": Cluster.dynamo_kv,
    "sglang-cache-aware": Cluster.sglang_cache_aware,
}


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
    """Returns the jobs by request id. Each one's `result` has the fields that its record should have."""
    client, now_ns, jobs = Client(rows, lanes, origin_ns), origin_ns, {}
    pools = [Cluster(config, "decode" if "prefill" in config else "both")]
    if "prefill" in config:
        pools.append(Cluster(config | config["prefill"], "prefill", pools[0]))
    front, replicas = pools[-1], [replica for pool in pools for replica in pool.replicas]
    successors = {item["dependencies"][0]["request_id"]: item for item in rows if item.get("reply_tokens")}
    while True:
        for replica in replicas:
            if replica.steps and replica.steps[0][0] == now_ns:
                replica.end_step(now_ns)
        front.end_transfers(now_ns)
        while (upcoming := client.next_row(now_ns)) and upcoming[0] == now_ns:
            item = upcoming[2]
            job = Job(item, successors.get(item["request_id"]), trace_block, config["block_tokens"])
            job.result["start_perf_ns"] = now_ns
            jobs[job.id], client.results[job.id] = job, job.result
            if front.role == "prefill":
                prompt = Job(item | {"output_length": 0}, None, trace_block, front.config["block_tokens"])
                prompt.whole_job, prompt.result = job, job.result
                job.result["prefill_replica"] = config["replicas"] + front.submit(prompt, now_ns)
            else:
                job.result["replica"] = front.submit(job, now_ns)
        for replica in replicas:
            replica.plan(now_ns)
        times_ns = [*filter(None, (replica.next_event_ns() for replica in replicas)), *(upcoming or ())[:1]]
        times_ns += [done_ns for done_ns, _, _ in front.sending]
        if not times_ns:
            return jobs
        now_ns = min(times_ns)
