# An SSH ProxyCommand that needs only bash and cat: connect PROXY_HOST PROXY_PORT HOST PORT
exec 3<>"/dev/tcp/$1/$2" || exit
case $3 in *:*) host="[$3]" ;; *) host=$3 ;; esac
printf 'CONNECT %s:%s HTTP/1.1\r\nUser-Agent: ssh\r\n\r\n' "$host" "$4" >&3
read -r _ status _ <&3
while read -r line <&3 && [ "$line" != $'\r' ]; do :; done
if [ "$status" != 200 ]; then
    cat <&3 >&2
    exit 1
fi
# Only the reader keeps the output open, so ssh sees the server hang up.
cat <&3 2>/dev/null &
exec >&3
cat
kill $! 2>/dev/null
