# Prints the sum of its arguments. It has a fault for a model to find.
sum=1
for number in "$@"; do sum=$((sum + number)); done
echo "$sum"
