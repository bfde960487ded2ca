"""The 256 tokens that synthetic prompts are made of.

Each word is one token after a space in nine common tokenizers, and without the space in GPT-2 and
SmolLM2, so a prompt's length needs no tokenizer. All have four letters, and the ids four digits, so
a token is always five bytes and a prompt can be cut by arithmetic.
"""

TOKEN_BYTES = 5

WORDS = """
that with from have this will they more said your were been like them year some
when than over also part time what just into work only play back most know need
want even make then look very does down many call well much such long show good
made last used same game here take hand high help sign find team lead read real
fact both each head life pass turn feel best must open post come week form next
mark hard rest full care case less list home left data main keep plan camp name
four move near free book away days tell talk view word cost give kind mean past
line grow ever sing news hour deal side hold city once done seen fund went sent
five land face area mind miss food half else true type live room fall step pick
wind pack foot item file upon text code page port rate walk site size easy soon
host role ball film stay card cell sold soft held late deep base link pull ways
bill tool felt road gets fast goal wide slow path date fair draw town sort bank
safe cast wall term ones door club paid load note star song cool save feet sell
fine feed gone send gold rock rule mill jobs park wait ship band blog spot blue
hair mode cook drop rank unit edit jump gain runs push born join cold core roll
copy task heat wood cash mere pair flow fuel trip farm sale tree grab plus rent
""".split()  # noqa: SIM905

TOKEN_IDS = range(2000, 2256)
"""Past the control and byte tokens of common vocabularies, and within the smallest."""
