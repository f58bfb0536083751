"""Why a record is dropped or cut. These names are keys in a job's status."""

NO_REPLY = "noReply"
EMPTY_REPLY = "emptyReply"
NO_PROMPT = "noPrompt"
SAME_REPLIES = "sameReplies"
DIFFERENT_PROMPTS = "differentPrompts"
REFUSED_BY_TEMPLATE = "refusedByTemplate"
REPLY_NOT_FOUND = "replyNotFound"
ALREADY_TEMPLATED = "alreadyTemplated"
PROMPT_TOO_LONG = "promptTooLong"
SAME_ONCE_CUT = "sameOnceCut"
REPLY_CUT = "replyCut"
LATER_TURNS_CUT = "laterTurnsCut"
CUT_BY_TEMPLATE = "cutByTemplate"

CUTS = (REPLY_CUT, LATER_TURNS_CUT, CUT_BY_TEMPLATE)
MEANINGS = {
    NO_REPLY: "there is no reply to train on",
    EMPTY_REPLY: "the reply is empty",
    NO_PROMPT: "nothing comes before the reply",
    SAME_REPLIES: "chosen and rejected are the same",
    DIFFERENT_PROMPTS: "chosen and rejected answer different prompts",
    REFUSED_BY_TEMPLATE: "the chat template refuses it; repair it, or set spec.model.chatTemplate",
    REPLY_NOT_FOUND: "the chat template does not write the reply whole after its prompt",
    ALREADY_TEMPLATED: "its text has been through a chat template; give the plain messages",
    PROMPT_TOO_LONG: "the prompt leaves no room for the reply; raise spec.data.sequenceLength",
    SAME_ONCE_CUT: "chosen and rejected differ only past the cut; raise spec.data.sequenceLength",
    REPLY_CUT: "a reply loses its end and its stop token",
    LATER_TURNS_CUT: "later turns are left off",
    CUT_BY_TEMPLATE: "the chat template leaves out part of a reply, such as its reasoning",
}


class DroppedError(Exception):
    """A well-formed record gives no sample."""

    def __init__(self, reason: str, detail: str = "") -> None:
        self.reason = reason
        self.detail = detail
