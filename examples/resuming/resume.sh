#!/usr/bin/env bash
# Prints the data of each event once, and goes on at the next gateway if a stream breaks.
#     resume.sh '{"messages": [{"role": "user", "content": "Hi"}], "stream": true}' URL...
body=$1
shift
id=
for gateway in "$@"; do
  while IFS= read -r line; do
    case $line in
      'data: '*) data=${line#data: } ;;
      'id: '*) # an event's last line
        [[ $data == '{"error"'* ]] && echo "$data" >&2 && break
        id=${line#id: }
        printf '%s\n' "$data"
        [[ $data == '[DONE]' ]] && exit 0
        ;;
    esac
  done < <(curl -sSNf "$gateway/v1/chat/completions" --data-raw "$body" \
    -H 'x-tokenloom-resumable: true' -H "Last-Event-ID: $id" \
    -H "Authorization: Bearer ${OPENAI_API_KEY:-none}")
done
exit 1
