from mlx_runner.cli.chat.conversation import Conversation


def ask(conversation, text):
    return conversation.asking({"role": "user", "content": text})


def count_characters(messages):
    return sum(len(message["content"]) for message in messages)


def test_what_is_sent_fits_and_its_start_seldom_changes():
    chat, starts = Conversation().with_system("rules"), set()
    for _ in range(40):
        chat = ask(chat, "q").fitted(50, count_characters)
        assert count_characters(chat.sent) <= 50
        assert [message["role"] for message in chat.sent[:2]] == ["system", "user"]
        starts.add(chat.dropped)
        chat = chat.answered("a")
    assert len(chat.messages) == 81
    assert 1 < len(starts) < 5


def test_the_newest_message_is_never_dropped():
    chat = ask(ask(Conversation(), "old").answered("a"), "long" * 50)
    assert chat.fitted(50, count_characters).sent == [{"role": "user", "content": "long" * 50}]


def test_undoing_all_that_was_sent_brings_back_the_older_turns():
    chat = ask(ask(Conversation(), "old").answered("a"), "new").dropping(1)
    assert len(chat.without_last_turn().sent) == 2


def test_loaded_messages_keep_their_order_and_their_keys():
    roles = ["system", "assistant", "user", "assistant", "tool", "assistant", "user"]
    messages = [{"role": role, "content": "", "name": "x"} for role in roles]
    chat = Conversation.of(messages)
    assert chat.messages == messages and len(chat.turns) == 3
