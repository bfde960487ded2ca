"""A call depends on the replies that its new input quotes."""

import json
import random

import pytest

from graphcore.deadline import timeline
from live.words import WORDS
from tests.recording.scenes import Scene, assistant, user
from tests.support.traces import MS

TASK_A, TASK_B = "Check the parser for off-by-one errors.", "Check the cache for stale entries."
ANSWER_A, ANSWER_B = "The parser drops the last line of a file.", "The cache never evicts a renamed key."
SUMMARY = "So far the parser was checked, and one fault was found in its handling of line ends."


@pytest.fixture(params=["chat", "messages", "responses"])
def scene(request):
    return Scene(request.param)


def fan_out(scene, *, user_name="", at_s=0, answers=(ANSWER_A, ANSWER_B), wrap="{}".format, labels=({}, {}, {})):
    lead = scene.agent(**labels[0]).turn(f"{user_name}plan", at_s, "Review the repository.", tasks=[TASK_A, TASK_B])
    first = scene.helper(**labels[1]).turn(f"{user_name}a1", at_s + 1.1, f"Your job is to {TASK_A}", tasks=["ls"])
    scene.helper(**labels[2]).turn(f"{user_name}b", at_s + 1.2, TASK_B, say=answers[1])
    first.turn(f"{user_name}a2", at_s + 4, results=["parser.py"], say=answers[0])
    return lead.turn(f"{user_name}sum", at_s + 5.2, results=list(map(wrap, answers)), say="Two faults.")


FAN_OUT = {
    "plan": [],
    "a1": ["spawn plan"],
    "b": ["spawn plan"],
    "a2": ["sequence a1"],
    "sum": ["join a2", "join b", "sequence plan"],
}


@pytest.mark.parametrize("wrap", ["<result>{}</result>".format, json.dumps, lambda answer: answer[:9], lambda _: "ok"])
def test_subagents_are_spawned_by_their_tool_call_and_joined_however_their_answer_is_passed_on(scene, wrap):
    fan_out(scene, wrap=wrap)
    assert (scene.edges(), scene.plays()) == (FAN_OUT, [["a1 a2", "b", "plan sum"]])
    assert {edge.delay_ns for edge in scene.graph().requests[-1].edges} == {200 * MS}


@pytest.mark.parametrize("counted_ids", [False, True])
@pytest.mark.parametrize("offset_s", [0, 0.05, 1.3, 20])
@pytest.mark.parametrize("answers", [(ANSWER_A, ANSWER_B), ("The parser is fine as it is.", "So is the cache, today.")])
def test_two_users_with_the_same_prompt_stay_apart(counted_ids, offset_s, answers):
    scene = Scene(counted_ids=counted_ids)
    fan_out(scene, user_name="x")
    fan_out(scene, user_name="y", at_s=offset_s, answers=answers)
    plays = scene.plays()
    assert [sorted(len(session.split()) for session in play) for play in plays] == [[1, 2, 2]] * 2
    assert sorted(map(len, scene.edges().values())) == sorted([*map(len, FAN_OUT.values())] * 2)
    if answers[0] != ANSWER_A:  # Otherwise the two are alike in every way, and either pairing is right.
        assert {"join ya2", "join yb"} < set(scene.edges()["ysum"])


def test_a_background_child_is_joined_where_its_answer_is_quoted_and_not_before(scene):
    answer = "Le résumé est prêt: rien à signaler.\nTout va bien dans le cache."
    lead = scene.agent().turn("plan", 0, "Review.", tasks=[TASK_A, TASK_B])
    lead.turn("go-on", 1.1, results=["started", "started"], tasks=["make"])
    scene.helper().turn("a", 1.3, TASK_A, say=answer, took_s=3)
    scene.helper().turn("forgotten", 1.3, TASK_B, say=ANSWER_B, took_s=2)
    lead.turn("still", 3, results=["built"], tasks=["test"])
    lead.turn("told", 5, json.dumps({"completed": answer}), results=["passed"], tasks=["lint"])
    lead.turn("told-again", 7, results=[answer])
    edges = scene.edges()
    assert [edges[name] for name in ("a", "forgotten", "still", "told", "told-again")] == [
        ["spawn plan"],
        ["spawn plan"],
        ["sequence go-on"],
        ["join a", "sequence still"],
        ["sequence told"],
    ]


def test_a_child_that_is_woken_waits_for_the_message_that_woke_it(scene):
    lead = scene.agent().turn("plan", 0, "Review.", tasks=[TASK_A])
    child = scene.helper().turn("a1", 1.1, TASK_A, say=ANSWER_A)
    lead.turn("more", 2.2, results=[ANSWER_A], tasks=[TASK_B])
    child.turn("a2", 3.3, TASK_B, say=ANSWER_B)
    lead.turn("sum", 4.4, results=[ANSWER_B])
    edges = scene.edges()
    assert (edges["a2"], edges["sum"]) == (["join more", "sequence a1"], ["join a2", "sequence more"])


def test_children_that_ran_one_at_a_time_keep_their_order(scene):
    lead = scene.agent().turn("plan", 0, "Review.", tasks=[TASK_A, TASK_B])
    scene.helper().turn("a", 1.01, TASK_A, say=ANSWER_A)
    scene.helper().turn("b", 2.02, TASK_B, say=ANSWER_B)
    lead.turn("sum", 3.03, results=[ANSWER_A, ANSWER_B])
    assert scene.edges()["b"] == ["replay_barrier a", "spawn plan"]
    assert {edge.delay_ns for edge in scene.graph().requests[2].edges} == {10 * MS}


def test_a_model_call_inside_a_tool_is_found_by_its_answer(scene):
    lead = scene.agent().turn("fetch", 0, "What is new?", tasks=["http://news.example"])
    scene.agent("Summarise.", ()).turn("inner", 1.5, "<html>A long page.</html>", say="Rain is due on Tuesday.")
    lead.turn("answer", 2.6, results=["Summary: Rain is due on Tuesday."])
    assert scene.edges() == {"fetch": [], "inner": ["spawn fetch"], "answer": ["join inner", "sequence fetch"]}


@pytest.mark.parametrize("keeps_history", [False, True])
def test_workers_of_a_plan_are_its_children_and_their_merge_continues_it(scene, keeps_history):
    lead = scene.agent(tools=()).turn("plan", 0, "Plan a review.", say=f"1. {TASK_A}\n2. {TASK_B}")
    for name, task, answer in (("a", TASK_A, ANSWER_A), ("b", TASK_B, ANSWER_B)):
        (lead.fork() if keeps_history else scene.helper()).turn(name, 1.1, f"Please {task[:-1]} today", say=answer)
    if keeps_history:
        lead.turn("sum", 2.2, assistant(ANSWER_A), assistant(ANSWER_B), "Merge.")
    else:
        scene.agent("You merge.", ()).turn("sum", 2.2, f"- {ANSWER_A}\n- {ANSWER_B}")
    assert (scene.plays(), scene.edges()["sum"]) == ([["a", "b", "plan sum"]], ["join a", "join b", "sequence plan"])


def change_prompt_and_tools(agent):
    agent.system, agent.tools = "You finish the job.", ("finish",)


def tick_the_clock(agent):
    agent.system += " It is later now."


def trim(agent):
    agent.history = agent.history[-1:]


def clear_old_results(agent):
    agent.history = [entry | {"content": "[cleared]"} if entry["role"] == "tool" else entry for entry in agent.history]


def drop_tool_calls(agent):
    agent.tools = (*agent.tools, "more")
    agent.history, agent.open_ids = agent.history[:1], []


def write_as_a_transcript(agent):
    agent.history, agent.open_ids = [user(f"So far: {json.dumps(agent.history[-1])}")], []


@pytest.mark.parametrize(
    "change", [change_prompt_and_tools, tick_the_clock, trim, clear_old_results, drop_tool_calls, write_as_a_transcript]
)
def test_a_conversation_stays_one_session_whatever_is_done_to_its_history(scene, change):
    agent = scene.agent().turn("t0", 0, "Review the repository.", tasks=["ls"])
    for number in (1, 2, 3):
        change(agent)
        agent.turn(f"t{number}", 1.5 * number, results=[f"result {number}"], tasks=[f"cat {number}"])
    assert scene.edges() == {"t0": [], "t1": ["sequence t0"], "t2": ["sequence t1"], "t3": ["sequence t2"]}


@pytest.mark.parametrize("keep", [lambda history: history[-3:], lambda history: [*history[:-2], history[-1]]])
def test_a_chat_without_tools_survives_a_window_or_a_message_that_is_sent_only_once(scene, keep):
    agent = scene.agent(tools=())
    for number in range(5):
        agent.turn(f"t{number}", 9 * number, f"Question {number}?", f"It is {number} o'clock.", say=f"Answer {number}.")
        agent.history = keep(agent.history)
    assert scene.plays() == [["t0 t1 t2 t3 t4"]]


@pytest.mark.parametrize("ending", ["", "\nWhat next?"])
def test_a_history_that_grows_within_one_message_is_one_session_and_shares_its_prefix(scene, ending):
    for name in "xy":
        notes = f"You are {name}. " + "Use the tools with care. " * 40
        for number in range(3):
            scene.agent(tools=()).turn(f"{name}{number}", 60 * number, notes + ending, say=f"Action: ls {number}")
            notes += f"\nAction: ls {number}\nObservation: file {number}"
    graph = scene.graph()
    assert scene.plays() == [["x0 x1 x2"], ["y0 y1 y2"]]
    first, second = ({n for span in graph.prompts.path(i) for n in graph.prompts.block_numbers(*span)} for i in (0, 1))
    assert len(first & second) >= len(first) - 2 > 10


@pytest.mark.parametrize("labels", [{}, {"session": "s"}])
@pytest.mark.parametrize("style", ["appends", "forks", "transcribes"])
def test_a_compaction_is_a_turn_that_the_next_one_waits_for(scene, labels, style):
    agent = scene.agent(**labels).turn("t0", 0, "Review.", tasks=["ls"])
    agent.turn("t1", 2, results=["a.py"], tasks=["cat a.py"])
    before = agent.fork(**labels)
    agent.turn("t2", 4, results=["pass"], tasks=["pytest"])
    if style == "appends":
        agent.turn("compact", 6, "Summarise.", results=["ok"], say=SUMMARY)
    elif style == "forks":
        before.turn("compact", 6, "Summarise.", say=SUMMARY)
    else:
        scene.agent("Summarise.", (), **labels).turn("compact", 6, json.dumps(agent.history), say=SUMMARY)
    agent.history = [user(f"This continues from: {SUMMARY}"), *agent.history[-1:] * (style == "forks")]
    agent.turn("t3", 7.1, results=["ok"] * (style == "forks"), tasks=["ls"]).turn("t4", 9, results=["done"])
    assert (scene.plays(), scene.edges()["t3"]) == ([["t0 t1 t2 compact t3 t4"]], ["sequence compact"])


@pytest.mark.parametrize("title_at_s", [0, 1.9, 3.5, 20])
def test_side_calls_stay_in_their_play_and_hold_nothing_up(scene, title_at_s):
    agent = scene.agent(session="s").turn("t0", 2, "Review the repository.", say="It has three modules.")
    scene.agent("Give a title.", (), session="s").turn("title", title_at_s, "Review the repository.", say="Review")
    agent.fork(session="s").turn("suggest", 3.1, "What might the user ask next?", say="List them.")
    agent.turn("t1", 5, "Which is the largest?", say="The parser.")
    assert scene.plays() == [["suggest", "t0 t1", "title"]]
    assert (scene.edges()["t0"], scene.edges()["t1"], scene.graph().plays[0].id) == ([], ["sequence t0"], "s")


def test_a_side_call_that_ends_last_does_not_take_over_its_session(scene):
    lead = scene.agent(session="s").turn("plan", 0, "Review.", tasks=[TASK_A])
    labels = {"session": "c", "parent_session": "s"}
    child = scene.helper(**labels).turn("a1", 1.1, TASK_A, say="I will look first.")
    progress = child.fork(**labels)
    child.turn("a2", 2.2, "Go on.", tasks=["ls"]).turn("a3", 3.3, results=["a.py"], say=ANSWER_A)
    progress.turn("progress", 3.4, "Say what you are doing.", say="Reading files.")
    child.turn("afterthought", 4.4, "Anything to remember?", say="Nothing at all.")
    lead.turn("sum", 5.5, results=[ANSWER_A])
    assert (scene.edges()["a2"], scene.edges()["sum"]) == (["sequence a1"], ["join a3", "sequence plan"])


def test_a_named_session_keeps_its_order_where_the_data_says_nothing(scene):
    scene.agent("Route.", (), session="s").turn("route", 0, "Hello", say="2")
    scene.agent(session="s").turn("t0", 1.01, "Hello", tasks=["ls"]).turn("t1", 3, results=["a"])
    for number in range(3):
        scene.agent(session="batch").turn(f"b{number}", 5 * number, f"Document {number}", say="yes")
    assert scene.plays() == [["b0 b1 b2"], ["route t0 t1"]]


def test_headers_decide_between_users_and_the_data_still_picks_the_turn(scene):
    for name in "xy":
        labels = [{"session": name}, *({"session": f"{name}-{child}", "parent_session": name} for child in "ab")]
        fan_out(scene, user_name=name, labels=labels)
    assert scene.plays() == [[f"{n}a1 {n}a2", f"{n}b", f"{n}plan {n}sum"] for n in "xy"]
    assert {e.relation for r in scene.graph().requests for e in r.edges if not e.inferred} == {"sequence", "spawn"}


def test_subagents_that_send_their_parents_session_are_children_all_the_same(scene):
    fan_out(scene, labels=[{"session": "shared"}] * 3)
    assert (scene.edges(), scene.plays()) == (FAN_OUT, [["a1 a2", "b", "plan sum"]])


def test_text_that_strangers_share_links_nothing(scene):
    document = "The treaty was signed in the spring of that year, after a long siege. Nobody expected it to last."
    for number in range(3):  # An answer copied from a document that the next question has too.
        scene.agent(tools=()).turn(f"ask{number}", 1.01 * number, f"{document} Question {number}?", say=document[:68])
    for number in range(2):  # A search for the user's own words, just before another user says them.
        agent = scene.agent().turn(f"search{number}", 10 + 1.5 * number, TASK_A, tasks=[TASK_A])
        agent.turn(f"found{number}", 13 + 1.5 * number, results=["Let me know if you need anything else."])
    scene.agent(tools=()).turn("polite", 8, "Thanks!", say="Let me know if you need anything else.")
    scene.agent(tools=()).turn("joke", 20, "Tell me a joke", say="No.")
    scene.agent(tools=()).turn("longer", 22, "Tell me a joke about cats", say="No.")
    assert len(scene.plays()) == 8


def test_calls_of_different_plays_never_wait_for_each_other():
    scene = Scene()
    scene.agent(play="one").turn("plan", 0, "Review.", tasks=[TASK_A])
    scene.helper(play="two").turn("a", 1.1, TASK_A)
    scene.helper(play="one").turn("unrelated", 5, "Hello")
    assert [(play.id, len(play.requests)) for play in scene.graph().plays] == [("one", 2), ("two", 1)]
    assert not any(scene.edges().values())


@pytest.mark.parametrize("seed", range(6))
def test_random_trees_of_many_users_at_once_are_recovered_exactly(seed):
    chance, expected = random.Random(seed), {}
    scene = Scene(["chat", "messages", "responses"][seed % 3], counted_ids=seed > 2)

    def sentence():
        return " ".join(chance.choices(WORDS[:12], k=9)) + "."

    def run(prompt, at_s, spawner, depth):
        agent, told, results = scene.helper() if depth else scene.agent(), [prompt], []
        waits = [f"spawn {spawner}"] if spawner else []
        for turns_left in reversed(range(chance.randint(1, 3))):
            name, took_s, say = str(len(expected)), chance.uniform(1, 3), sentence()
            expected[name], tasks = sorted(waits), [sentence() for _ in range(chance.randint(1, 3) * bool(turns_left))]
            agent.turn(name, at_s, *told, results=results, say=say, tasks=tasks, took_s=took_s)
            at_s, told, waits = at_s + took_s, [], [f"sequence {name}"]
            children = [run(task, at_s + chance.uniform(0, 0.2), name, depth + 1) for task in tasks if depth < 2]
            waits += [f"join {last}" for last, _, _ in children]
            results = [answer for _, answer, _ in children] or ["ok"] * len(tasks)
            at_s = max([at_s, *(end_s for _, _, end_s in children)]) + chance.uniform(0, 0.3) * bool(turns_left)
        return name, say, at_s

    for _ in range(12):
        run("Review the repository.", chance.uniform(0, 5), None, 0)
    assert scene.edges() == expected


def reply_tokens(scene):
    return [request.reply_tokens for request in scene.graph().requests]


@pytest.mark.parametrize(
    ("change", "reasoning_tokens", "next_prompt_tokens", "expected"),
    [
        (None, None, 200, 30),
        (None, 22, 200, 8),
        (None, None, 112, 12),
        (tick_the_clock, None, 200, 0),
        (trim, None, 200, 0),
        (lambda agent: agent.history.__setitem__(-1, assistant("Something else was said.")), None, 200, 0),
    ],
)
def test_reply_tokens_count_only_a_reply_that_follows_its_whole_prompt(
    scene, change, reasoning_tokens, next_prompt_tokens, expected
):
    usage = {"prompt_tokens": 100, "completion_tokens": 30, "reasoning_tokens": reasoning_tokens}
    agent = scene.agent().turn("t0", 0, "Review.", say="I will look.", tasks=["ls"], **usage)
    if change:
        change(agent)
    agent.turn("t1", 2, results=["a.py"], prompt_tokens=next_prompt_tokens, completion_tokens=1)
    assert (reply_tokens(scene), scene.edges()["t1"]) == ([0, expected], ["sequence t0"])


def alone(scene, system, name, at_s, text, say, **details):
    return scene.agent(system, ()).turn(name, at_s, text, say=say, **details)


@pytest.mark.parametrize(("gap_s", "plays"), [(0.01, 1), (0.5, 2)])
def test_an_agent_that_gets_the_users_message_as_a_router_ends_waited_for_it(scene, gap_s, plays):
    alone(scene, "Route.", "route", 0, f"Which desk is this for? {TASK_A}", "billing")
    alone(scene, "You do billing.", "answer", 1 + gap_s, TASK_A, ANSWER_A)
    assert len(scene.plays()) == plays


def test_each_speaker_waits_for_the_supervisor_that_chose_it(scene):
    said = [TASK_A]
    for number, (speaker, answer) in enumerate([("writer", ANSWER_A), ("critic", ANSWER_B), ("writer", SUMMARY)]):
        alone(scene, "Choose.", f"choose{number}", 2.02 * number, "\n".join([*said, "Who is next?"]), speaker)
        scene.agent(speaker, (), map(user, said)).turn(f"speak{number}", 2.02 * number + 1.01, say=answer)
        said.append(answer)
    (play,) = scene.graph().plays
    slower = timeline(play, lambda request: 10 * request.recorded_ns)
    assert slower["speak2"].dispatch_ns == 50_050 * MS


def test_an_agent_waits_for_a_simulated_user_who_only_says_yes(scene):
    customer, agent = scene.agent("You are a customer.", ()), scene.agent()
    customer.turn("u0", 0, "Hello!", say=TASK_A)
    agent.turn("a0", 1.01, TASK_A, say=ANSWER_A)
    customer.turn("u1", 2.02, ANSWER_A, say="Yes.")
    agent.turn("a1", 3.03, "Yes.")
    assert scene.edges()["a1"] == ["replay_barrier u1", "sequence a0"]


def test_a_side_call_that_ends_by_chance_just_before_a_turn_holds_nothing_up(scene):
    agent = scene.agent().turn("t0", 0, "Review.", say=ANSWER_A)
    agent.fork().turn("suggest", 3, "What might the user ask next?", say="List them.")
    alone(scene, "Answer.", "stranger", 1.01, "Hello", "Hi.", took_s=2.99)
    agent.turn("t1", 4.01, "Go on.", say=ANSWER_B)
    assert scene.edges()["t1"] == ["sequence t0"]


def test_workers_get_a_few_words_of_a_plan_in_json(scene):
    topics = ["Wind farm siting", "Grid storage"]
    alone(scene, "Plan.", "plan", 0, "Report on energy.", json.dumps({"sections": topics}))
    for name, topic in zip("ab", topics, strict=True):
        alone(scene, "Write.", name, 1.1, f"Write about {topic} for the report.", "Done.")
    assert scene.edges() == {"plan": [], "a": ["spawn plan"], "b": ["spawn plan"]}


def test_a_label_in_json_does_not_link_the_next_document_of_a_batch(scene):
    alone(scene, "Label.", "first", 0, "Turbines need open land.", '{"topic": "wind farm siting", "tone": "neutral"}')
    alone(scene, "Label.", "second", 1.01, "A guide to wind farm siting in Wales.", '{"topic": "planning"}')
    assert len(scene.plays()) == 2


def test_an_agent_that_keeps_only_its_notes_from_each_reply_is_one_session(scene):
    for number, notes in enumerate(["", f"{ANSWER_A} {TASK_B}"]):
        reply = {"thinking": " ".join(WORDS[:90]), "memory": ANSWER_A, "goal": TASK_B}
        alone(scene, "Browse.", f"t{number}", 9 * number, f"<notes>{notes}</notes> Page {number}", json.dumps(reply))
    assert scene.plays() == [["t0 t1"]]


def test_a_step_that_each_revision_of_a_plan_repeats_stays_in_the_play(scene):
    steps = [TASK_A, TASK_B, "Write up what was found in both."]
    for number, answer in enumerate([ANSWER_A, ANSWER_B, SUMMARY]):
        asked = f"The plan was {steps[number - 1 :]}. Done: {[ANSWER_A, ANSWER_B][:number]}" if number else "Review."
        alone(scene, "Plan.", f"plan{number}", 2.02 * number, asked, json.dumps(steps[number:]))
        scene.helper().turn(f"step{number}", 2.02 * number + 1.01, "\n".join(steps[number:]), say=answer)
    (play,) = scene.graph().plays
    assert timeline(play, lambda request: 10 * request.recorded_ns)["step2"].dispatch_ns == 50_050 * MS


def test_a_worker_keeps_its_own_tool_call_when_others_go_on_from_the_same_history(scene):
    shared = [user(TASK_A)]
    for number, answer in enumerate([ANSWER_A, ANSWER_B]):
        worker = scene.helper(history=shared).turn(f"ask{number}", 4 * number, tasks=["ls"])
        worker.turn(f"say{number}", 4 * number + 2, results=["a.py"], say=answer)
        shared.append(user(answer))
    assert scene.edges()["say0"] == ["sequence ask0"]
