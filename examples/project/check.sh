[ "$(sh total.sh 2 3)" = 5 ] || { echo "total.sh 2 3 should print 5"; exit 1; }
